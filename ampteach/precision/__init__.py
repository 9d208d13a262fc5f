"""Internal: the choice of device, and CUDA's autocast rules and fast kernels on the CPU."""

from ampteach.requirements import require_torch

require_torch()
