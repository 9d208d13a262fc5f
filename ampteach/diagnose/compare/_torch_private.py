"""The private parts of torch that only `compare` uses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction, checkpoint


def tensor_hooks(tensor: Tensor) -> list[dict[int, Any]]:
    """Those of `register_hook` and of `register_post_accumulate_grad_hook`, if it ever had any."""
    found = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return [hooks for hooks in found if hooks is not None]


@contextmanager
def no_reentrant_checkpoints() -> Iterator[None]:
    """`autograd.grad` cannot see into a reentrant checkpoint. The other kind computes the same."""

    def apply(function: Callable[..., Any], same_draws: bool, *args: Any) -> Any:
        return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=same_draws)

    earlier = vars(CheckpointFunction).get("apply")  # none, unless it is patched: it is inherited
    try:
        CheckpointFunction.apply = staticmethod(apply)  # type: ignore[method-assign]
        yield
    finally:
        del CheckpointFunction.apply
        if earlier is not None:
            CheckpointFunction.apply = earlier  # type: ignore[method-assign]
