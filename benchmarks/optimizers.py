"""What a step of `fixes.BF16AdamW` costs, beside stock AdamW on the same bf16 weights."""

from collections.abc import Callable

import timing
import torch
import torchvision
from torch import nn

from ampteach import fixes

ROUNDS, TARGET = 9, 2.0


def transformer(width: int, depth: int) -> nn.Module:
    return nn.Sequential(*(nn.TransformerEncoderLayer(width, 4, 4 * width) for _ in range(depth)))


MODELS: dict[str, Callable[[], nn.Module]] = {
    "transformer of width 64": lambda: transformer(64, 4),
    "ResNet-50": torchvision.models.resnet50,
    "transformer of width 768": lambda: transformer(768, 12),
}


def steps(device: torch.device) -> None:
    print("\nA step of BF16AdamW, over one of torch.optim.AdamW with its defaults")
    for name, build in MODELS.items():
        weights = list(build().to(device, torch.bfloat16).parameters())
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        optimizers = {
            "stock": torch.optim.AdamW(weights),
            "kahan": fixes.BF16AdamW(weights),
            "stochastic": fixes.BF16AdamW(weights, rounding="stochastic"),
            "fused": torch.optim.AdamW(weights, fused=True),
        }
        actions = {kind: optimizer.step for kind, optimizer in optimizers.items()}
        timing.interleaved(actions, rounds=1)  # the first step makes the state
        times = timing.interleaved(actions, ROUNDS)
        print(f"  {name}, {sum(weight.numel() for weight in weights) / 1e6:.1f} million weights")
        for kind in ("kahan", "stochastic"):
            ratios = timing.ratios(times[kind], times["stock"])
            print(f"    {kind}: {timing.against(ratios, 'x', TARGET)}")
        fused = timing.ratios(times["fused"], times["stock"])
        print(f"    stock AdamW with fused=True: {timing.summary(fused, 'x')}")
