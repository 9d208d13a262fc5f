"""Two real ranks of `torch.distributed`, and BatchNorm over the batches of both."""
