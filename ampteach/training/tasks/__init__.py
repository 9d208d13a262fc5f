"""What the networks learn: the batches, the losses and the held-out results of each task."""
