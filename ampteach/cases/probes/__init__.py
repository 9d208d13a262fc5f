"""Side experiments that some claims need, apart from the training loop of their case."""
