"""DDP over NCCL, which becomes DDP over gloo, and `DataParallel` on one GPU."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DataParallel, DistributedDataParallel

from ampteach.precision.redirect import _torch_private as private
from ampteach.precision.redirect import places
from ampteach.precision.redirect.patches import Patches, always, sees_a_gpu, to_cpu


def install(patches: Patches) -> None:
    patches.wrap(DataParallel, "__init__", _on_one_gpu)
    patches.wrap(DataParallel, "forward", _with_inputs_moved)
    if dist.is_available():
        device = property(_get_device, lambda ddp, value: vars(ddp).update(device=value))
        patches.replace(DistributedDataParallel, "device", device, create=True)
        patches.wrap(*private.SYNC_BATCH_NORM_CHECK, always(None))  # on one rank it needs no GPU
        patches.wrap(DistributedDataParallel, "forward", _with_inputs_moved)
        patches.wrap(dist, "init_process_group", _over_gloo)
        patches.wrap(DeviceMesh, "__init__", _mesh_of_cpus)
        patches.wrap(DistributedDataParallel, "__init__", _on_no_gpu)


def _get_device(ddp: Any) -> Any:
    if "device" not in vars(ddp):
        raise AttributeError("device")
    gpu = places.gpu_named(device := vars(ddp)["device"])
    return gpu.device if gpu and sees_a_gpu() else device


def _over_gloo(init: Callable[..., None], backend: Any = None, *args: Any, **kwargs: Any) -> None:
    kwargs.pop("device_id", None)
    init("gloo" if backend is None or "nccl" in backend else backend, *args, **kwargs)


def _mesh_of_cpus(
    init: Callable[..., None], self: Any, device_type: str, *args: Any, **kwargs: Any
) -> None:
    init(self, to_cpu(device_type), *args, **kwargs)


def _on_no_gpu(
    init: Callable[..., None],
    self: Any,
    module: Any,
    device_ids: Any = None,
    output_device: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    init(self, module, None, None, *args, **kwargs)


def _on_one_gpu(init: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    init(self, *args, **kwargs)
    self.module.cuda()


def _with_inputs_moved(forward: Callable[..., Any], self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Both wrappers move a batch to the GPU, which scripts rely on."""
    is_ddp = isinstance(self, DistributedDataParallel)
    if gpu := places.first_gpu_in(self.parameters()) if is_ddp else places.current_gpu():
        args, kwargs = private.map_tensors(lambda tensor: tensor.to(gpu.device), (args, kwargs))
    return forward(self, *args, **kwargs)
