"""One file for each lesson, with the checkers, hints and solutions of its exercises."""
