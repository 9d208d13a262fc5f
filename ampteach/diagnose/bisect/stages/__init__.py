"""The stages of a bisection. Each makes its runs, and says no more than they have shown."""
