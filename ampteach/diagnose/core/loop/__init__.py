"""What the parts of `watch` share: the run, its events and readings, and the base of a check."""
