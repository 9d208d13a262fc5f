"""The stages of a bisection. Each makes its runs, and writes what they show into the evidence."""
