"""The result of a bisection: its data, the lines that it names, and how it is shown."""
