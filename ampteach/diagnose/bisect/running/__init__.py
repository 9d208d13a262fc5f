"""One run of the reader's program: what it is given, what observes it, and what comes back."""
