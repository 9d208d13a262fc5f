"""Internal: the choice of device, and CUDA's autocast rules and fast kernels on the CPU."""
