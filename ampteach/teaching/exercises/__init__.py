"""The lessons' exercises. A file named after a lesson holds its checkers, hints and solutions."""
