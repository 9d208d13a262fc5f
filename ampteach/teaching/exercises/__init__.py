"""`check`, and the code that the checkers share. The exercises themselves are in `by_lesson`."""
