"""Each case's own training code, up to its first backward pass, on fake CUDA tensors."""

import pytest
import torch
from support.oracle import cuda_autocast, fake_mode, needs_oracle
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ampteach import cases, fixes
from ampteach.cases.declaration import Settings
from ampteach.training.distributed.sync_bn import SmallSyncBatchNorm

pytestmark = [needs_oracle, pytest.mark.filterwarnings("ignore::UserWarning")]


class ReachedBackward(Exception):
    pass


class FakeGpu(TorchFunctionMode):
    """Whatever is moved to CUDA becomes fake. CPU tensors stay real, and raise if they mix."""

    def __init__(self):
        super().__init__()
        self.fake = fake_mode()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.Tensor.backward, torch.autograd.grad):
            raise ReachedBackward(args[0][0] if isinstance(args[0], tuple) else args[0])
        places = [getattr(a, "device", a) for a in tree_leaves((args, kwargs))]
        if not any(isinstance(place, torch.device) and place.type == "cuda" for place in places):
            return function(*args, **kwargs)
        if function is torch.Tensor.item:  # a held-out loss; fake tensors have no values
            return 1.0
        with self.fake:
            if function is torch.Tensor.to and args[0].is_cpu:
                return torch.empty(args[0].shape, dtype=args[0].dtype, device="cuda")
            return function(*args, **kwargs)


@pytest.fixture
def forward_pass(monkeypatch):
    def stop(main, *rest):
        raise ReachedBackward(main)

    def autocast(device_type, dtype=torch.float16, enabled=True):
        return cuda_autocast(dtype, enabled)

    def convert(model, function, **_):  # torch swaps tensors in place, which fake ones refuse
        for module in model.modules():
            for name, p in list(module.named_parameters(recurse=False)):
                setattr(module, name, torch.nn.Parameter(function(p.detach()), p.requires_grad))
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, function(buffer))
        return model

    monkeypatch.setattr(torch.nn.Module, "_apply", convert)
    monkeypatch.setattr(torch, "autocast", autocast)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # it would ask the driver
    monkeypatch.setattr("ampteach.precision.device.has_bf16", lambda device: True)
    # These two read values, which fake tensors do not have.
    monkeypatch.setattr(fixes, "balance_losses", stop)
    monkeypatch.setattr(torch.Tensor, "__bool__", lambda tensor: True)

    def run(name, variant, size="small"):
        case, device = cases.find(name, size), torch.device("cuda")
        changes = {"layout": "1x2", "steps": 2} if name == "syncbn_ddp" else {}
        if size == "full":
            changes["resolution"] = max(case.parameter("resolution").low, 32)
        with FakeGpu(), pytest.raises(ReachedBackward) as reached:
            next(case.train(Settings(**case.settings(variant, changes, device)), 0, device))
        return reached.value.args[0]

    return run


@pytest.mark.parametrize(
    ("name", "variant"), [(n, v) for n in cases.NAMES for v in cases.find(n).variants]
)
def test_no_tensor_is_left_on_the_cpu(forward_pass, name, variant):
    assert forward_pass(name, variant).device.type == "cuda"


@pytest.mark.parametrize("name", cases.SIZES["full"])
def test_nor_at_full_size(forward_pass, name):
    assert forward_pass(name, "fixed", "full").device.type == "cuda"


def test_synchronised_batchnorm_and_the_global_mean(monkeypatch):
    for name, value in {"is_initialized": True, "get_rank": 1, "get_world_size": 2}.items():
        monkeypatch.setattr(torch.distributed, name, lambda *_, value=value: value)
    reduced = []
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda t, **_: reduced.append(t.device))
    layer = SmallSyncBatchNorm(2)
    with fake_mode(), torch.no_grad():
        state = {k: torch.empty_like(v, device="cuda") for k, v in layer.state_dict().items()}
        layer.load_state_dict(state, assign=True)
        output = layer(torch.empty(1, 2, 4, 4, device="cuda"))
        assert fixes.global_masked_mean(output, output > 0).is_cuda
    assert [device.type for device in reduced] == ["cuda", "cuda"]


def test_the_oracle_catches_a_stray_tensor(forward_pass, monkeypatch):
    from ampteach.training.networks.models import SmallVGG

    stock = SmallVGG.forward
    monkeypatch.setattr(SmallVGG, "forward", lambda vgg, x: stock(vgg, x * torch.ones(3, 1, 1)))
    with pytest.raises(RuntimeError, match=r"(?i)device"):
        forward_pass("init_scale", "broken")
