"""Lesson 08: keep a moving average moving in bf16, and fix an embedding of time steps."""

from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from ampteach.teaching.exercises.exercise import Exercise
from ampteach.teaching.exercises.judging import matching_fault, need, need_dtype, tensor

# A decay, a number of steps and the size of the entries. At 0.999, bf16 loses every change.
_AVERAGES = ((0.999, 400, 1), (0.99, 60, 2**-24), (0.9, 10, 2**20))
_AVERAGE_TOLERANCE = 1.5 * 2**-7  # bf16's numbers between 1 and 2 are 2^-7 apart
_COSINE_TOLERANCE = 2**-8  # twice what rounding a cosine to bf16 can cost


def update_average(average: Tensor, carry: Tensor, weight: Tensor, decay: float) -> None:
    exact = average.float() + carry  # fp32
    exact += (1 - decay) * (weight - exact)
    average.copy_(exact)  # rounds to bf16
    carry.copy_(exact - average)  # what that rounding lost


def _without_carry(average: Tensor, carry: Tensor, weight: Tensor, decay: float) -> None:
    average.lerp_(weight, 1 - decay)


_AVERAGE_FAULTS = {
    "carry is never added to the average. A change that is too small for bf16 is then lost for "
    "good.": _without_carry
}


def _examine_average(answer: Any, device: torch.device) -> str:
    signs = torch.tensor([1, 1, -1, -1]).repeat(16)
    start = (signs * torch.linspace(1, 1.5, 64)).to(device, torch.bfloat16)
    distance = torch.tensor([0.5, -0.5], device=device).repeat(32)
    far, near = (start + distance).bfloat16(), (start + 0.75 * distance).bfloat16()

    def after(steps: int, function: Any, decay: float, carried: float = 0) -> Tensor:
        average, carry = start.clone(), torch.full_like(start, carried)
        for _ in range(steps):
            function(average, carry, far.clone(), decay)
        return average

    def with_large_carry(function: Any) -> list[Tensor]:
        return [after(1, function, decay, 0.25) for decay in (0.5, 0.9, 0.999)]

    def cause() -> str:
        pairs = ([after(steps, answer, decay) for decay in (0.5, 0.999)] for steps in (1, 100))
        if all(torch.equal(fast, slow) for fast, slow in pairs):
            return "Your function gives the same result for a decay of 0.5 as for 0.999. Use decay."
        return matching_fault(with_large_carry, answer, _AVERAGE_FAULTS, 2**-8)

    def never_written() -> str:
        read_only = start[:1].clone().expand_as(start)  # torch refuses to write to such a view
        try:
            answer(read_only, torch.zeros_like(start), far.clone(), 0.5)
        except RuntimeError:
            return ""
        if read_only.stride() != (0,):  # it has replaced the tensor's data
            return ""
        return "Your function never writes to that tensor. Change it in place, as copy_ and += do."

    need(
        not torch.equal(after(100, answer, 0.5), start),
        "With a decay of 0.5, each step should move average halfway to weight. In 100 steps, the "
        "tensor that was passed in as average does not change.",
        never_written,
    )
    for decay, steps, size in _AVERAGES:
        average, carry, exact = size * start, torch.zeros_like(start), size * start.double()
        for step in range(steps):
            weight = size * (far if step < steps / 2 else near)
            answer(average, carry, given := weight.clone(), decay)
            exact = exact.lerp(weight.double(), 1 - decay)
        need(
            average.dtype == carry.dtype == torch.bfloat16,
            "average and carry should stay in bf16. The aim is to need no fp32 copy.",
        )
        need(torch.equal(given, weight), "Your function changes weight. It should only read it.")
        worst = (average - exact).abs().argmax()
        need(
            (average - exact)[worst].abs() <= size * _AVERAGE_TOLERANCE,
            f"In {steps} steps with a decay of {decay}, an entry of average should go from "
            f"{size * start[worst]:.4g} to {exact[worst]:.4g}. Yours ends at {average[worst]:.4g}.",
            cause,
        )
    return "The average follows the weight as it would in fp32, even with a decay of 0.999."


def embed_steps(steps: Tensor, frequencies: Tensor) -> Tensor:
    angles = steps[:, None] * frequencies  # elementwise, so neither autocast nor TF32 rounds it
    return angles.cos().to(torch.bfloat16)  # a cosine is at most 1, so it rounds well


def _rounded_embedding(steps: Tensor, frequencies: Tensor, rounded: tuple[str, ...]) -> Tensor:
    def kept(name: str, values: Tensor) -> Tensor:
        return values.bfloat16().float() if name in rounded else values

    return kept("angles", kept("steps", steps)[:, None] * kept("frequencies", frequencies)).cos()


def _embedding_faults(autocast: bool) -> dict[str, Any]:
    faults = {}
    for count in (1, 2, 3):
        for rounded in combinations(("steps", "frequencies", "angles"), count):
            names = " and the ".join(rounded).replace(" and", ",", max(count - 2, 0))
            words = f"the {names} are rounded to bf16 before the cosine."
            if count == 3 and autocast:
                words += " Autocast does that to a matmul, even one with fp32 inputs."
            faults[words] = partial(_rounded_embedding, rounded=rounded)
    return faults


def _examine_embedding(answer: Any, device: torch.device) -> str:
    trials = [
        (torch.arange(1000), 10000 ** -(torch.arange(8) / 8)),
        (torch.randint(1000, (50,)), torch.rand(5)),
    ]

    def results(function: Any, autocast: bool) -> list[Tensor]:
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            return [
                tensor(function(*(x.to(device, copy=True) for x in trial)), [*map(len, trial)])
                for trial in trials
            ]

    for autocast, where in ((False, "Without autocast"), (True, "With autocast only")):
        run = partial(results, autocast=autocast)
        for (steps, frequencies), found in zip(trials, run(answer), strict=True):
            right = (steps[:, None] * frequencies.double()).cos()
            errors = (found.cpu() - right).abs()
            i, j = divmod(int(errors.argmax()), len(frequencies))
            need(
                errors[i, j] <= _COSINE_TOLERANCE,
                f"{where}, the entry for step {steps[i]} and frequency {frequencies[j]:.4g} is "
                f"{found[i, j]:.3f}. The cosine of their product is {right[i, j]:.3f}.",
                partial(
                    matching_fault, run, answer, _embedding_faults(autocast), _COSINE_TOLERANCE
                ),
            )
    for autocast in (False, True):
        need_dtype(results(answer, autocast)[0], torch.bfloat16)
    return "The cosines of all 1,000 steps are right, with autocast and without."


EXERCISES = {
    "moving_average": Exercise(
        _examine_average,
        update_average,
        (
            "This is Kahan summation. Let average + carry, added in fp32, be the exact average, "
            "and update that.",
            "average.copy_(exact) writes in place, and rounds to bf16. The new carry is what that "
            "rounding lost: the exact value minus the new average.",
        ),
    ),
    "time_steps": Exercise(
        _examine_embedding,
        embed_steps,
        (
            "There are two roundings to remove: the casts that you can see, and the one that "
            "autocast adds to every matmul.",
            "An outer product needs no matmul: steps[:, None] * frequencies broadcasts. That is "
            "also safe from TF32, which can round the inputs of an fp32 matmul on a GPU.",
        ),
    ),
}
