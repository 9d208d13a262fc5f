"""The engine of every diagnosis: run a subject again with one change, and judge the difference."""
