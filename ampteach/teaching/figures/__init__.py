"""The figures of single topics, such as BatchNorm, attention or fp8, one topic to a file."""
