"""Without a scale, fp8 rounds small gradients to zero. With a delayed one, a spike overflows."""

import torch
from torch import Tensor, nn

from ampteach.cases import parameters
from ampteach.cases.declaration import Case, Claim, Runs, Settings, Steps, Variant
from ampteach.cases.measures import accuracy_below, learns
from ampteach.cases.parameters import Choice, Number
from ampteach.precision.conditions import conditions
from ampteach.training.networks.decoder import WIDTH, Decoder
from ampteach.training.networks.fp8_linear import (
    LAYERS,
    SCALINGS,
    range_filled,
    share_lost,
    use_fp8,
)
from ampteach.training.record import Run, all_finite
from ampteach.training.tasks.cipher import cipher_batches, evaluate_decoder, new_decoder, token_loss
from ampteach.training.tasks.data import Device

STEPS_AFTER_SPIKE = 10


def add_outlier(model: Decoder, factor: float) -> None:
    """Multiply one channel of attention's input by `factor`, and divide its weights by it.

    In exact arithmetic nothing changes, in the forward pass or in training.
    """
    boost = torch.ones(WIDTH)
    boost[0] = factor
    boost = boost.to(model.embed.weight.device)
    model.block.qkv.register_forward_pre_hook(lambda layer, inputs: inputs[0] * boost)
    nn.utils.parametrize.register_parametrization(model.block.qkv, "weight", _Divided(boost))


class _Divided(nn.Module):
    def __init__(self, by: Tensor) -> None:
        super().__init__()
        self.by = by

    def forward(self, weight: Tensor) -> Tensor:
        return weight / self.by


def layer_gradients(seed: int = 0, device: Device = "cpu") -> Tensor:
    """Every gradient that arrives at one of the four linear layers on the first step, in fp32."""
    model, arrived = new_decoder(seed, device), list[Tensor]()

    def keep(layer: nn.Module, inputs: object, output: Tensor) -> None:
        output.register_hook(lambda gradient: arrived.append(gradient.flatten()))

    for name in LAYERS:
        getattr(model.block, name).register_forward_hook(keep)
    tokens, targets = next(cipher_batches(1, seed, device, size=16))
    with conditions(torch.device(device)):
        token_loss(model(tokens), targets).backward()
    return torch.cat(arrived)


def train(s: Settings, seed: int, device: torch.device) -> Steps:
    model = new_decoder(seed, device)
    layers = use_fp8(model, s.scaling, s.clamp) if s.fp8 else []
    if s.outlier != 1:
        add_outlier(model, s.outlier)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3, eps=1e-8 / s.micro_batches)
    run = Run(model, optimizer)
    for step, (tokens, targets) in enumerate(cipher_batches(s.steps, seed, device, size=16)):
        if s.spike and step == s.steps - STEPS_AFTER_SPIKE:
            targets = targets.flip(0)  # each sequence gets another's targets
        optimizer.zero_grad()
        loss = token_loss(model(tokens), targets)
        (loss / s.micro_batches).backward()
        optimizer.step()
        run.record(
            loss,
            gradients_lost=share_lost(layers) if layers else 0.0,
            inputs_lost=share_lost(layers, "input") if layers else 0.0,
            range_filled=range_filled(layers) if layers else 0.0,
        )
        yield run
    run.metrics = evaluate_decoder(model)


def outcome(run: Run) -> str:
    accuracy = f"held-out accuracy is {run.metrics['accuracy']:.0%}"
    if not run.settings["fp8"]:
        return f"In fp32, {accuracy}."
    if not all_finite(run.model.parameters()):
        return f"A gradient overflowed and was applied: the weights are NaN, and {accuracy}."
    return (
        f"On the first step, {run.history['gradients_lost'][0]:.0%} of the gradient entries and "
        f"{run.history['inputs_lost'][0]:.0%} of the input entries underflowed to 0, each in its "
        f"worst layer. At the end, {accuracy}."
    )


def _nan_after_spike(runs: Runs) -> int | None:
    run = runs("spike_unclamped")
    step = run.first_nonfinite
    return None if step is None else step - (run.steps - STEPS_AFTER_SPIKE)


_SPIKE = {"scaling": "delayed", "spike": True, "steps": 120}
_OUTLIER = {"outlier": 1e7}
_WITH_OUTLIER = "with a channel that is ten million times the others"

CASE = Case(
    name="fp8",
    parameters=(
        Choice("scaling", "which entries share a scale", SCALINGS),
        Number(
            "micro_batches",
            "the loss is divided by this, as when gradients are accumulated",
            1024,
            1,
            2**20,
            (1, 16, 64, 256, 1024, 4096),
        ),
        Number(
            "outlier",
            "one input channel is multiplied by this",
            1.0,
            1,
            1e9,
            (1.0, 1e2, 1e4, 1e5, 1e6, 1e7),
        ),
        Choice("spike", "a mislabelled batch, ten steps before the end", (False, True)),
        Choice("clamp", "clamp gradients to e5m2's range before the cast", (True, False)),
        Choice("fp8", "off runs everything in fp32", (True, False)),
        parameters.steps(90),
    ),
    controls=("micro_batches", "scaling", "outlier", "spike", "clamp"),
    # Missing scales lose gradients in backward. An outlier loses the inputs of the forward pass.
    panels=("loss", "gradients_lost", "inputs_lost"),
    variants={
        "broken": Variant("fp8, no scales", {}),
        "fixed": Variant("fp8, a scale per tensor", {"scaling": "tensor"}),
        "fp32": Variant("fp32", {"fp8": False}),
        "undivided": Variant("fp8, no scales, loss not divided", {"micro_batches": 1}),
        "spike_unclamped": Variant("delayed, not clamped", _SPIKE | {"clamp": False}),
        "spike_clamped": Variant("delayed, clamped", _SPIKE),
        "outlier_fp32": Variant("fp32", _OUTLIER | {"fp8": False}),
        "outlier_tensor": Variant("a scale per tensor", _OUTLIER | {"scaling": "tensor"}),
        "outlier_row": Variant("a scale per row", _OUTLIER | {"scaling": "row"}),
        "outlier_block": Variant("a scale per block", _OUTLIER | {"scaling": "block"}),
    },
    train=train,
    outcome=outcome,
    claims=(
        accuracy_below("broken", "fp8 without scales fails once gradients are small", 0.6),
        Claim(
            "gradients_round_to_zero",
            "without scales, a layer loses nearly all of its gradient",
            "fraction of the non-zero entries, on the first step",
            lambda runs: runs("broken").history["gradients_lost"][0],
            low=0.9,
        ),
        learns("undivided", "fp8 without scales learns while gradients are large", 0.8),
        learns("fixed", "with a scale for each tensor it learns", 0.8),
        learns("fp32", "it learns in fp32", 0.8),
        Claim(
            "spike_overflows",
            "with delayed scales and no clamp, a mislabelled batch makes the next loss NaN",
            "steps from that batch to the first NaN",
            _nan_after_spike,
            low=1,
            high=1,
        ),
        Claim(
            "no_spike_no_overflow",
            "with delayed scales and no mislabelled batch, the run needs no clamp",
            "held-out accuracy",
            lambda runs: runs("spike_unclamped", spike=False).metrics["accuracy"],
            low=0.8,
        ),
        learns("spike_clamped", "a clamp lets delayed scales survive a mislabelled batch", 0.8),
        Claim(
            "mild_outlier_is_harmless",
            "a scale per tensor copes with a channel that is 10,000 times the others",
            "held-out accuracy",
            lambda runs: runs("outlier_tensor", outlier=1e4).metrics["accuracy"],
            low=0.8,
        ),
        accuracy_below("outlier_tensor", f"{_WITH_OUTLIER}, a scale per tensor fails", 0.6),
        accuracy_below("outlier_row", f"{_WITH_OUTLIER}, a scale per row fails", 0.6),
        learns("outlier_fp32", f"{_WITH_OUTLIER}, fp32 learns", 0.8),
        learns("outlier_block", f"{_WITH_OUTLIER}, a scale per block learns", 0.8),
    ),
)
