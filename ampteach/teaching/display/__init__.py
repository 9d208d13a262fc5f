"""What the figures and widgets share: the style, tables, and plots of runs and of gradients."""
