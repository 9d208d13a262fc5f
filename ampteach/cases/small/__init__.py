"""The cases at the size that the lessons run: one file for each failure, with its `CASE`."""
