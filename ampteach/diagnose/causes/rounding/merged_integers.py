"""Whole numbers, such as time stamps, that a cast rounds more coarsely than they vary.

Where only a later operator needs the finer steps, `lost_resolution.py` finds this kind too.
"""

import math
from collections.abc import Iterator

import torch

from ampteach.diagnose.core.faults import Fault, Kind
from ampteach.diagnose.core.loop.check import Check, when_read
from ampteach.diagnose.core.loop.events import Operation
from ampteach.diagnose.core.tensors import HALF
from ampteach.diagnose.experiment.distance import blur
from ampteach.diagnose.experiment.rerun import causes

MERGED_INTEGERS = Kind(
    "merged_integers",
    heading="A cast merges distinct integers",
    found_when="A cast to 16 bits rounds different integers, such as positions, to the same "
    "value, and a later operator needs them apart. Also when the cast changes them by more than "
    "25% of their standard deviation.",
    fix="with torch.autocast(device.type, enabled=False):\n"
    "    features = encode(positions.float())  # cast only the result to 16 bits",
    lesson="08_bf16",
)
BLURRED = 0.25  # of the standard deviation
FEWEST_VALUES = 8  # a mask's two values are no measurement


class MergedIntegers(Check):
    @when_read(
        Operation,
        operators=lambda operator: operator.name in ("_to_copy", "arange"),
        calls=lambda call: call.phase != "backward" and call.results[0].dtype in HALF,
    )
    def judge(self, operation: Operation) -> Iterator[Fault]:
        call, dtype = operation.call, operation.call.results[0].dtype
        if not 2 / torch.finfo(dtype).eps <= operation.peak < math.inf:
            return
        if any(map(call.gone, call.inputs())):
            return
        source = causes.whole_numbers(call)
        if source is None or (share := blur(source.flatten(), dtype).item()) <= BLURRED:
            return
        if len(source.unique()) >= FEWEST_VALUES and (merged := causes.merging(call)):
            cause = f"{merged} That changes them by {share:.0%} of their standard deviation."
            fix = "x = x - offset  # in fp32 or as integers, before the cast; then scale them"
            yield call.fault(MERGED_INTEGERS.name, cause, phase="forward", fix=fix)
