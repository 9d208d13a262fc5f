"""What the three tools share: operators, their calls and tapes, tensors, lines and faults."""
