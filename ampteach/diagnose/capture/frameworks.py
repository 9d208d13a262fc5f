"""What the call stack says about who owns the loop and the model."""

import sys
from collections.abc import Iterator
from types import FrameType

from torch import nn

_FRAMEWORKS = {  # the first that is on the stack counts, as the others are built on Accelerate
    "trainer": ("transformers.trainer",),
    "lightning": ("lightning.pytorch.", "pytorch_lightning."),
    "accelerate": ("accelerate.",),
}
_INLINE = ("<listcomp>", "<dictcomp>", "<genexpr>", "<lambda>")  # parts of their caller


def _callers() -> Iterator[tuple[str, FrameType]]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield str(frame.f_globals.get("__name__")), frame
        frame = frame.f_back


def framework() -> str | None:
    modules = [module for module, _ in _callers()]
    for name, prefixes in _FRAMEWORKS.items():
        if any(module.startswith(prefixes) for module in modules):
            return name
    return None


def whole_model(part: nn.Module) -> nn.Module:
    """The module whose method, such as Lightning's `training_step`, is calling its `part`."""
    for module, frame in _callers():
        if module.startswith(("ampteach.diagnose.", "torch.")) or frame.f_code.co_name in _INLINE:
            continue
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        owner = frame.f_locals.get("self") if is_method else None
        if not isinstance(owner, nn.Module):
            break
        if any(member is part for member in owner.modules()):
            part = owner
    return part


def is_in_forward(model: nn.Module) -> bool:
    forwards = (frame for _, frame in _callers() if frame.f_code.co_name == "forward")
    return any(frame.f_locals.get("self") is model for frame in forwards)
