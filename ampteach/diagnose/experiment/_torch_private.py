"""Every private torch interface that this subpackage uses."""

import torch

BACKWARD_PASS = torch.autograd, "_engine_run_backward"
# The attributes that hold the arguments of torch.autocast and of GradScaler.
AUTOCAST_ENABLED, AUTOCAST_DTYPE, AUTOCAST_CACHE = "_enabled", "fast_dtype", "_cache_enabled"
SCALER_ENABLED, SCALER_FIRST_SCALE = "_enabled", "_init_scale"

modes_off = torch._C.DisableTorchFunction  # or every look at a tensor's dtype passes through them
