"""The result of a bisection: its data, its sentences, and how it is shown."""
