"""Measurements of a model or a step: gradients, attention, sharpness, time and memory."""
