"""The small and the full-size networks, their layers, and their pre-trained weights."""
