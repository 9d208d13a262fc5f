"""Casts that destroy the resolution which a later operator needs."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from support.faults.parts import BF16, amp, gap, in_fp32, mlp
from support.faults.registry import faulty, healthy

RATES = 0.93 * 5.0 ** -(torch.arange(8) / 8)


def _features(encode, exact, draw, width):
    """A head that is trained on `encode(draw())`. The figure is the error of those features."""
    wrong = [0.0]

    def loss(model, i):
        given = draw()
        features = encode(given)
        with in_fp32():
            wrong[0] = gap([features], [exact(given)])
        return model(features.reshape(-1, width)).float().square().mean()

    return amp(nn.Linear(width, 1), loss, BF16, after=lambda i: wrong[0])


@faulty("lost_resolution", "encoder.rates", "fp32", steps=40)
def frequencies_cast_with_the_model(fixed):
    """huggingface/transformers issue 25681."""

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rates", RATES.clone())

        def forward(self, positions):
            angles = positions.float()[:, None] * self.rates.float()  # here
            return torch.cat([angles.sin(), angles.cos()], 1)

    def loss(model, i):
        positions = torch.randint(16384, (128,))
        return F.mse_loss(model(positions).float(), (positions[:, None] * RATES).sin())

    model = nn.Sequential()
    model.encoder, model.head = Encoder(), nn.Linear(16, 8)
    model.encoder.to(torch.float32 if fixed else BF16)  # here
    return amp(model, loss, BF16, lr=5e-2)


@faulty("lost_resolution", "needs more precision", "enabled=False")
def one_fractional_timestep(fixed):
    """modelscope/DiffSynth-Studio issue 562."""

    def encode(t):
        t = t.to(torch.float32 if fixed else BF16)  # here
        return (t.float()[:, None] * RATES).sin()

    def draw():
        return 600 + 400 * torch.rand(1)

    return _features(encode, lambda t: (t[:, None] * RATES).sin(), draw, 8)


@faulty("merged_integers", "distinct integers", "enabled=False")
def positions_in_four_dimensions(fixed):
    def encode(positions):
        positions = positions.to(torch.float32 if fixed else BF16)  # here
        return (positions.float() * RATES).cos()

    def draw():
        return torch.arange(2048).view(1, 1, 2048, 1)

    return _features(encode, lambda positions: (positions * RATES).cos(), draw, 8)


@faulty("lost_resolution", "needs more precision", "enabled=False")
def coordinates_for_sampling_a_wide_image(fixed):
    """electronmicroscopy/quantem pull 280, pytorch/pytorch issue 89836."""
    image = torch.randn(1, 4, 2, 1024)

    def sample(grid):
        return F.grid_sample(image, grid.float(), align_corners=True).movedim(1, -1)

    def encode(points):
        with in_fp32(fixed):
            grid = points @ torch.eye(2)  # here
        return sample(grid)

    return _features(encode, sample, lambda: 2 * torch.rand(1, 8, 8, 2) - 1, 4)


@faulty("lost_resolution", "index", "enabled=False")
def cells_of_a_fine_grid(fixed):
    """pytorch/pytorch issue 89212."""
    table = torch.randn(4097, 4)

    def encode(x):
        x = x.to(torch.float32 if fixed else BF16)  # here
        return table[(x.float() * 4096).floor().long()]

    return _features(encode, lambda x: table[(x * 4096).long()], lambda: torch.rand(64), 4)


@faulty("merged_integers", "distinct integers", "enabled=False", steps=3)
def causal_mask_from_positions(fixed):
    """RosettaCommons/foundry pull 236."""

    def encode(n):
        positions = torch.arange(n, dtype=torch.float32 if fixed else BF16)  # here
        return (positions[:, None] >= positions).float()

    return _features(encode, lambda n: torch.ones(n, n).tril(), lambda: 600, 600)


@faulty("lost_resolution", "needs more precision", "enabled=False")
def phase_of_an_oscillator(fixed):
    def phase(seconds, dtype):
        turns = (seconds * 440).to(dtype)  # here
        return turns.float() % 1

    def encode(seconds):
        return phase(seconds, torch.float32 if fixed else torch.float16)

    return _features(encode, lambda s: phase(s, torch.float32), lambda: 4 * torch.rand(64), 4)


@healthy()
def counts_from_a_noisy_sensor():
    def loss(model, i):
        x = torch.randn(128, 8)
        counts = (2048 + 500 * x).round().long()
        return F.mse_loss(model((counts.to(BF16) - 2048) / 500).float(), x[:, :1])

    return amp(mlp(), loss, BF16)


@healthy()
def positions_as_a_smooth_ramp():
    def loss(model, i):
        ramp = torch.arange(2048).to(BF16)[:, None] / 2048
        return F.mse_loss(model(ramp).float(), (2 * math.pi * ramp.float()).sin())

    return amp(mlp(1), loss, BF16)


@healthy()
def angles_in_fp32_and_their_cosines_in_bf16():
    exact = (2.0 ** -torch.arange(8)).bfloat16()

    def encode(positions):
        return (positions.float()[:, None] * exact.float()).cos().bfloat16()

    return _features(encode, encode, lambda: torch.randint(16384, (128,)), 8)


@healthy()
def predicted_pitch_picks_a_bin():
    model = nn.ModuleDict({"pitch": nn.Linear(8, 1), "table": nn.Embedding(64, 1)})

    def loss(model, i):
        x = torch.randn(64, 8)
        pitch = model["pitch"](x)
        bins = (pitch.detach().sigmoid() * 63).long()[:, 0]
        return F.mse_loss(pitch.float() + model["table"](bins), x[:, :1])

    return amp(model, loss, BF16)
