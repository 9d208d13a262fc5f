"""Lesson 09's claims on a model that is trained in bf16 and then served in fp16."""

import copy
import functools

import torch

from ampteach import fixes
from ampteach.cases.declaration import Claim, Runs
from ampteach.precision.conditions import conditions
from ampteach.precision.device import autocast
from ampteach.training.networks.decoder import Decoder
from ampteach.training.tasks.cipher import cipher_batches, evaluate_decoder, new_decoder, token_loss
from ampteach.training.tasks.data import Device

# The learning rate rises to its peak and falls again. Such a high peak grows the weights quickly.
STEPS, PEAK_LR = 300, 1.0


@functools.lru_cache(maxsize=1)
def _train(seed: int, device: torch.device) -> Decoder:
    with conditions(device):
        model = new_decoder(seed, device, qk_norm=True)
        optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0)
        for step, (tokens, targets) in enumerate(cipher_batches(STEPS, seed, device)):
            optimizer.param_groups[0]["lr"] = PEAK_LR * 2 * min(step + 1, STEPS - step) / STEPS
            with autocast(device, "bf16"):
                loss = token_loss(model(tokens), targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return model


def trained_in_bf16(seed: int = 0, device: Device = "cpu") -> Decoder:
    """A decoder with QK-norm, trained under bf16 autocast without weight decay."""
    return copy.deepcopy(_train(seed, torch.device(device)))


def _served(runs: Runs, precision: str, islands: bool = False) -> float:
    model = trained_in_bf16(runs.seed, runs.device)
    if islands:
        fixes.fp32_island(model.block.out)
        fixes.fp32_island(model.block.down)
    return evaluate_decoder(model, precision)["accuracy"]


CLAIMS = (
    Claim(
        "bf16_serving_works",
        "a model that was trained in bf16 without weight decay works in bf16",
        "held-out accuracy",
        lambda runs: _served(runs, "bf16"),
        low=0.8,
    ),
    Claim(
        "fp16_serving_fails",
        "the model that was trained in bf16 fails when it is served in fp16",
        "held-out accuracy",
        lambda runs: _served(runs, "fp16"),
        high=0.6,
    ),
    Claim(
        "islands_mend_serving",
        "the bf16 model works in fp16 once the two layers that write to the residual stream run "
        "in fp32",
        "held-out accuracy",
        lambda runs: _served(runs, "fp16", islands=True),
        low=0.8,
    ),
)
