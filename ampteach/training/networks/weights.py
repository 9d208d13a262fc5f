"""Pre-trained weights, from where the reader says. They load whole, or there is an error."""

import argparse
import os
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ampteach.errors import UsageError

SOURCES = '"torchvision", "hf:OWNER/NAME" or a file'
_COUNTER = "num_batches_tracked"  # frozen BatchNorm layers have none
_THE_MODEL = ("state_dict", "model_state_dict", "model")  # chosen over, say, an "ema" beside it


def load_pretrained(module: nn.Module, architecture: str, source: str | None) -> None:
    """Fill `module`, a part of torchvision's `architecture`, from `source`; with None, do nothing.

    The checkpoint may hold more than the module, under any prefix, as a detector holds its ResNet.
    """
    if source is not None:
        load_one_of({architecture: module}, source)


def load_one_of(modules: Mapping[str, nn.Module], source: str) -> nn.Module:
    """Fill and return the one of `modules`, keyed by architecture, whose weights `source` holds.

    The source "torchvision" gives the weights of the first.
    """
    first_name, first_module = next(iter(modules.items()))
    state = {k: v for k, v in _read(first_name, source).items() if not k.endswith(_COUNTER)}
    matches = [
        (name, prefix, weights)
        for name, module in modules.items()
        for prefix, weights in _matches(module, state)
    ]
    wanted = " or ".join(modules)
    if not matches:
        raise UsageError(
            f"{source} holds no {wanted} with torchvision's layer names, such as "
            f"{next(iter(first_module.state_dict()))}; name weights for that architecture"
        )
    name, _, weights = matches[0]
    if not all(value.isfinite().all() for value in weights.values()):
        raise UsageError(f"the weights in {source} are not all finite; name others")
    for other_name, _, other in matches[1:]:
        if other_name != name or any(not torch.equal(other[k], weights[k]) for k in weights):
            places = " and ".join(repr(prefix.rstrip(".")) for _, prefix, _ in matches)
            raise UsageError(
                f"{source} holds different weights for a {wanted} under {places}; "
                "save the one that you mean in a file of its own"
            )
    modules[name].load_state_dict(modules[name].state_dict() | weights)
    return modules[name]


def _matches(
    module: nn.Module, state: Mapping[str, Tensor]
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Each prefix under which `state` holds all the weights of `module`, and those weights."""
    own = module.state_dict()
    needed = [key for key in own if not key.endswith(_COUNTER)]
    parts = {key.partition(".")[0] for key in needed}
    for prefix in (key.removesuffix(needed[0]) for key in state if key.endswith(needed[0])):
        below = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
        found = {key: value for key, value in below.items() if key.partition(".")[0] in parts}
        # A ResNet-34 holds every key of a ResNet-18, so extra keys are a mismatch too.
        if found.keys() <= own.keys() and all(
            key in found and found[key].shape == own[key].shape for key in needed
        ):
            yield prefix, found


def _read(architecture: str, source: str) -> dict[str, Tensor]:
    hub = source == "torchvision" or source.startswith("hf:")
    if not hub and not os.path.isfile(os.path.expanduser(source)):
        raise UsageError(f"no file {source}; weights must be {SOURCES}")
    try:
        state = _fetch(architecture, source)
    except ImportError as error:
        way_out = "python -m pip install huggingface_hub safetensors"
        raise UsageError(f"reading {source} needs {error.name}; run: {way_out}") from error
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"{source} is no checkpoint of tensors and plain values, and loading other objects "
            "could run code; name a state_dict, saved by torch.save(model.state_dict(), file)"
        ) from error
    except Exception as error:  # each library has errors of its own
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"
        way_out = "check the name and the network, or name a file" if hub else "name a state_dict"
        raise UsageError(f"cannot get weights from {source} ({cause}); {way_out}") from error
    for key in _THE_MODEL:
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    return dict(_flat(state, ""))


def _flat(state: Any, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """Every tensor in nested dictionaries, under its keys joined by dots."""
    for key, value in state.items() if isinstance(state, Mapping) else ():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        else:
            yield from _flat(value, f"{prefix}{key}.")


def _fetch(architecture: str, source: str) -> Any:
    if source == "torchvision":
        from torchvision.models import get_model_weights

        return get_model_weights(architecture)["IMAGENET1K_V1"].get_state_dict(check_hash=True)
    path = os.path.expanduser(source)
    if source.startswith("hf:"):
        from huggingface_hub import hf_hub_download

        path = hf_hub_download(source.removeprefix("hf:"), "model.safetensors")
    if path.endswith(".safetensors"):
        from safetensors.torch import load_file

        return load_file(path)
    with torch.serialization.safe_globals([argparse.Namespace]):  # a script's saved options
        return torch.load(path, map_location="cpu", weights_only=True)
