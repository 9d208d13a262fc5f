"""The lessons' exercises. Each file holds one lesson's checkers, hints and solutions."""
