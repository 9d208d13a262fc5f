"""The interactive parts: `explore`, the number explorer, and the controls that they use."""
