"""Make a full-size case out of a small one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ampteach.cases.declaration import Case, Claim, Settings, Steps, Variant
from ampteach.cases.parameters import Number, Parameter, Weights


def scale_up(
    small: Case,
    train: Callable[[Settings, int, torch.device], Steps],
    *,
    build: Callable[[Settings, int], object],
    on_gpu: Mapping[str, Any],
    on_cpu: Mapping[str, Any],
    smallest: int,
    claims: Sequence[Claim],
    parameters: Sequence[Parameter] = (),
    variants: Mapping[str, Variant] | None = None,
    largest: int = 1024,
) -> Case:
    """`on_gpu` gives new defaults, the resolution among them, and `on_cpu` cheaper ones over those.

    `parameters` and `variants` are added, or replace those of the same name.
    """
    resolution = Number("resolution", "pixels along an image's side", smallest, smallest, largest)
    by_name = {p.name: p for p in (*small.parameters, resolution, Weights(), *parameters)}
    for name, default in on_gpu.items():
        number = by_name[name]
        assert isinstance(number, Number)
        by_name[name] = replace(number, default=default, stops=())
    return replace(
        small,
        size="full",
        parameters=tuple(by_name.values()),
        on_cpu=on_cpu,
        controls=(),
        variants={**small.variants, **(variants or {})},
        train=train,
        build=build,
        claims=tuple(claims),
    )
