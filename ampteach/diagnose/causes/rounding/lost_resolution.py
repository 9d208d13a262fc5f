"""Angles, coordinates and indices that are rounded more coarsely than their use allows.

They are judged at the operator that uses them, and reported at the line that rounded them.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ampteach.diagnose.causes.rounding.merged_integers import MERGED_INTEGERS
from ampteach.diagnose.core.calls import Call
from ampteach.diagnose.core.faults import Fault, Kind
from ampteach.diagnose.core.loop.check import Check, at_once
from ampteach.diagnose.core.loop.events import Computed, Forward
from ampteach.diagnose.core.loop.run import Run
from ampteach.diagnose.core.operators import aten, names_of
from ampteach.diagnose.core.sites import Site
from ampteach.diagnose.core.tape import storage_id
from ampteach.diagnose.core.tensors import HALF, NAMES, describe, peak, tensors_in
from ampteach.diagnose.experiment.distance import blur, percent
from ampteach.diagnose.experiment.rerun import causes
from ampteach.diagnose.experiment.rerun.shadows import Indices, Shadows
from ampteach.diagnose.experiment.rerun.witness import (
    Measure,
    given_to,
    in_fp32,
    repeatable,
    testify,
)

LOST_RESOLUTION = Kind(
    "lost_resolution",
    heading="A value needs more precision than its dtype has",
    found_when="Rounding to 16 bits changes an angle, a phase, a sampling coordinate or an index "
    "too much for the operator that uses it. Also when rounding a model's input changes it by "
    "more than 25% of its standard deviation.",
    fix=causes.IN_FP32,
    lesson="08_bf16",
)
SEARCHED_CALLS = 64
RADIANS = 0.08  # root mean square; it costs a sine about 8% of its size
PERIODS = 0.03
PIXELS = 0.2
CHANGED_INDICES = 0.2
BLURRED = 0.25  # of an input's standard deviation
LAST_BITS = 3  # a value that ends in so many zeros is taken to be exact, as 0.5 and 3 are
LEAST_ANGLE = 32  # below this, one rounding to bf16 cannot reach RADIANS
_ANGLES = {"sin": 0, "cos": 0, "tan": 0, "polar": 1}  # with the position of the angle
_PHASES = names_of(aten.remainder, aten.fmod, aten.frac)
_SAMPLERS = names_of(aten.grid_sampler_2d, aten.grid_sampler_3d, aten.cudnn_grid_sampler)
_LOOKUPS = names_of(
    aten.embedding, aten.index, aten.index_select, aten.gather, aten.take, aten.nll_loss_forward
)
_LOOKUPS |= names_of(aten.index_put, aten.index_add, aten.scatter, aten.scatter_add)
_PAIRINGS = names_of(aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, aten.sub)
_USES = {*_ANGLES, *_PHASES, *_SAMPLERS, *_LOOKUPS, *_PAIRINGS, "_to_copy"}


def _typical_gap(unit: float | Tensor) -> Measure:
    def measure(value: Tensor, reference: Tensor) -> float:
        gap = ((value.float() - reference) / unit).nan_to_num(0, 0, 0)
        return gap.square().mean().sqrt().item()

    return measure


def _share_changed(value: Tensor, reference: Tensor) -> float:
    return (value != reference).float().mean().item()


class LostResolution(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._judged: set[tuple[Site, str]] = set()  # in this pass
        self._quantised = False  # whether a float has been cast to a whole number
        self._inputs: set[int] = set()

    @at_once(Forward)
    def start(self, event: Forward) -> None:
        self._judged.clear()
        given = tensors_in([event.args, event.kwargs]) if event.sampled else ()
        self._inputs = {id(t) for t in given if t.dtype == torch.float32 and t.grad_fn is None}

    @at_once(Computed, operators=lambda operator: operator.name in _USES)
    def use(self, computed: Computed) -> Iterator[Fault]:
        call, name = computed.call, computed.call.name
        if call.phase == "backward" or (call.operator.mutable and name not in _LOOKUPS):
            return
        if name == "_to_copy":
            self._quantised |= not call.results and call.args[0].is_floating_point()
            if id(call.args[0]) in self._inputs and call.results:
                yield from _blurred_input(call)
        elif (key := (call.site._replace(module=None), name)) not in self._judged:
            self._judged.add(key)
            yield from self._judge(call)

    def _judge(self, call: Call) -> Iterator[Fault]:
        name, args = call.name, call.args
        if not all(type(t) in (Tensor, torch.nn.Parameter) for t in tensors_in(args)):
            return
        if name in _ANGLES and LEAST_ANGLE < peak(args[_ANGLES[name]]) < math.inf:
            words = "angle", "typically {:.2f} radians"
            yield from self._measure(call, args[_ANGLES[name]], _typical_gap(1), RADIANS, *words)
        elif name in _PHASES and args[0].is_floating_point():
            measure = _typical_gap(args[1] if len(args) > 1 else 1)
            yield from self._measure(call, args[0], measure, PERIODS, "operand", "{:.2f} periods")
        elif name in _SAMPLERS:
            measure = _typical_gap(2 / args[1].new_tensor(args[0].shape[:1:-1]).float())
            yield from self._measure(call, args[1], measure, PIXELS, "grid", "{:.1f} pixels")
        elif name in _LOOKUPS and self._quantised:
            for index in (t for t in tensors_in(args) if t.dtype in (torch.int64, torch.int32)):
                words = "index", "at least 1 in {:.0%} of its entries"
                yield from self._measure(call, index, _share_changed, CHANGED_INDICES, *words)
        elif name in _PAIRINGS:
            yield from self._pairs(call)

    def _stretch(self, call: Call, operand: Tensor) -> list[Call]:
        found = self.run.recent.leading_to(call, operand, SEARCHED_CALLS)
        return repeatable(found, operand)

    def _measure(
        self, call: Call, operand: Tensor, measure: Measure, limit: float, noun: str, amount: str
    ) -> Iterator[Fault]:
        calls = self._stretch(call, operand)
        whole = not operand.is_floating_point()
        indices = Indices.COMPUTED if whole else Indices.AS_THEY_ARE
        if whole and not _too_fine(operand, calls):
            return
        error = measure(operand, in_fp32(calls, operand, Shadows(indices)))
        testimony = error > limit and testify(calls, operand, Shadows(indices), measure)
        if testimony and testimony.cure and testimony.dtype:
            effect = f"{noun} of {call.label} by {amount.format(error)}"
            yield _rounded_here(call, testimony.cure, NAMES[testimony.dtype], effect)
            return
        for tensor in given_to(calls):
            if (dtype := _rounded_to(tensor)) and calls:
                known = Shadows(indices)
                known.set(tensor, _nudged(tensor, dtype))
                before = in_fp32(calls, operand, Shadows(indices))
                moved = measure(before, in_fp32(calls, operand, Shadows(indices, known)))
                if moved > limit:
                    effect = f"{noun} of {call.label} by {amount.format(moved)}"
                    yield self._rounded_earlier(call, calls, tensor, NAMES[dtype], effect)
                    return

    def _rounded_earlier(
        self, call: Call, calls: list[Call], tensor: Tensor, dtype: str, effect: str
    ) -> Fault:
        user = next(e for e in calls if storage_id(tensor) in map(storage_id, e.arguments()))
        cast, name = self.run.casts.of(tensor), self.run.buffer_name(tensor)
        subject = f"The buffer {name}" if name else "A value that this line uses"
        origin = "It is cast on this line" if cast else "No cast from fp32 was observed"
        cause = (
            f"{subject} has only the precision of {dtype}. {origin}. A rounding error of that "
            f"size changes the {effect}. A later .float() cannot bring the lost digits back."
        )
        fix = (
            "# Keep it in fp32: model.to(dtype) casts buffers too. Cast only the parameters,\n"
            "for p in model.parameters():\n"
            "    p.data = p.data.to(dtype)\n"
            "# or compute the buffer again after the cast."
        )
        fix = fix if name else "# Keep it in fp32 from its creation until after its last use."
        fault = call.fault(LOST_RESOLUTION.name, cause, fix=fix, phase="forward")
        site = cast._replace(module=user.site.module) if cast else user.site
        return replace(fault, site=site, operands=[describe(tensor)])

    def _pairs(self, call: Call) -> Iterator[Fault]:
        """Each position against each other, as for a causal mask or a relative distance."""
        operands = [t for t in call.args[:2] if isinstance(t, Tensor) and t.is_floating_point()]
        if len(operands) < 2 or call.returned.numel() <= max(t.numel() for t in operands):
            return
        found = [
            next((e for e in self._stretch(call, t)[-4:] if causes.merging(e)), None)
            for t in operands
        ]
        if found[0] and found[1]:
            where = causes.place(call.site, found[0].site)
            cause = (
                f"{causes.merging(found[0])} Then {call.label}, on {where}, combines every one of "
                "them with every other."
            )
            fault = call.fault(MERGED_INTEGERS.name, cause, phase="forward")
            yield replace(fault, site=found[0].site)


def _rounded_here(call: Call, cure: list[Call], dtype: str, effect: str) -> Fault:
    merging = next(filter(causes.merging, cure), None)
    blamed = merging or cure[0]
    needs = f"{call.label}, on {causes.place(call.site, blamed.site)}, needs more precision"
    cause = (
        f"{causes.merging(blamed) or f'This line rounds to {dtype}.'} But {needs}: compared with "
        f"the fp32 reference, rounding changes the {effect}."
    )
    kind = MERGED_INTEGERS.name if merging else LOST_RESOLUTION.name
    fix = causes.fix_between(blamed.site, call.site)
    if merging and call.name in _LOOKUPS:
        fix = f"# Keep ids and indices as integers throughout. If they must be computed:\n{fix}"
    fault = call.fault(kind, cause, phase="forward", fix=fix)
    return replace(fault, site=blamed.site)


def _too_fine(index: Tensor, calls: list[Call]) -> bool:
    """Whether an index has more values than its 16-bit source can name. Fewer may flip unharmed."""
    dtypes = [t.dtype for call in calls for t in call.arguments() if t.dtype in HALF]
    return bool(dtypes) and index.max().item() > 2 / torch.finfo(dtypes[0]).eps


def _rounded_to(tensor: Tensor) -> torch.dtype | None:
    """The 16-bit dtype to which a constant has been rounded, if its digits leave no doubt.

    Rounding keeps as many digits of a small value as of a large one. An exact grid, such as
    k / 256, has fewer in its small values. Trained weights are what they are.
    """
    if tensor.requires_grad or not tensor.is_floating_point():
        return None
    values = tensor.flatten()[:4096].float()
    small = values[(values != 0) & (values.abs() < values.abs().max() / 2**LAST_BITS)]
    for dtype in (torch.bfloat16, torch.float16):
        inexact = _may_be_inexact(values, dtype)
        if tensor.dtype != dtype:  # it may have been cast back, but whole numbers prove nothing
            inexact &= values != values.round()
        fits = (values.to(dtype) == values).all() and inexact.sum() >= max(2, len(values) // 8)
        if fits and (_uses_last_bits(small, dtype).any() if len(small) else tensor.dtype == dtype):
            return dtype
    return None


def _uses_last_bits(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to(dtype).view(torch.int16) % 2**LAST_BITS != 0


def _may_be_inexact(values: Tensor, dtype: torch.dtype) -> Tensor:
    small_whole = (values == values.round()) & (values.abs() <= 2 / torch.finfo(dtype).eps)
    return _uses_last_bits(values, dtype) & ~small_whole


def _nudged(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """With a typical rounding error, which is 0.29 of the spacing."""
    values = tensor.float()
    spacing = torch.finfo(dtype).eps * 2 ** values.abs().log2().floor()
    return values + 0.29 * spacing * _may_be_inexact(values, dtype)


def _blurred_input(call: Call) -> Iterator[Fault]:
    """An input whose features have a large offset, such as longitudes within one town."""
    source, dtype = call.args[0], call.results[0].dtype
    if dtype not in HALF or source.ndim < 2 or source.numel() < 16 * source.shape[-1]:
        return
    columns = source.reshape(-1, source.shape[-1])[:4096]
    share = blur(columns, dtype).median().item()
    if share > BLURRED and not (columns == columns.round()).all():
        cause = (
            f"The model's input is cast to {NAMES[dtype]} here, and its mean is so large that "
            f"rounding changes a typical feature by {percent(share)} of its standard deviation."
        )
        fix = "x = (x - mean) / std  # in fp32, before the model"
        yield call.fault(LOST_RESOLUTION.name, cause, fix=fix, phase="forward")
