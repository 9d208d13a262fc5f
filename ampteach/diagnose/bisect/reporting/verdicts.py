"""The sentences of a result. Each says no more than the runs have shown."""

import re

from ampteach.diagnose.bisect.patching.edits import Edit, Island, Kept
from ampteach.diagnose.bisect.patching.source import Sources
from ampteach.diagnose.bisect.reporting import answer
from ampteach.diagnose.bisect.reporting.result import FP32, NO_SCALER, OTHER_SCALE, Bisection, Line
from ampteach.diagnose.bisect.running.failure import HANG, Failure
from ampteach.diagnose.bisect.running.history import History
from ampteach.diagnose.bisect.running.trial import Outcome
from ampteach.diagnose.bisect.runs import Limits
from ampteach.diagnose.bisect.searching.search import MOST_LINES
from ampteach.diagnose.core.files import cell_number, name_of_line

ONE_RANK = (
    "bisect runs one process. Run the script as a single rank: RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 "
    "MASTER_ADDR=localhost MASTER_PORT=29500 ampteach bisect SCRIPT"
)
NOT_REPEATABLE = "Its losses differ from run to run, so a rare failure may not have shown."
_NEEDS_RANK = re.compile(r"KeyError: '(LOCAL_RANK|RANK|WORLD_SIZE)'|variable \w+ expected, but not")
_NEEDS_CUDA = re.compile(r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|No supported gpu")
_CAST = re.compile(r"\.(half|bfloat16)\(\)|\.to\([^()]*float16")
SHOWN_PLACES = 8


def obstacle(noun: str, first: Outcome, limits: Limits) -> str | None:
    """Why the first run shows that no experiment can be made."""
    failure = first.failure
    if first.history.starts_ranks:
        return f"The {noun} trains in other processes, which bisect cannot reach. Run it in one."
    if failure is None:
        return None
    if _NEEDS_RANK.search(failure.text):
        return f"The {noun} expects torchrun. {ONE_RANK}"
    if _NEEDS_CUDA.search(failure.text):
        how = "pass --emulate-cuda" if noun == "script" else "use emulate_cuda(redirect=True)"
        return f"The {noun} needs a GPU, and there is none. To run it on the CPU, {how}."
    if failure.kind == HANG and limits.each_run is None:
        return f"The {noun} was {failure.text}. If that is its failure, give each run a limit."
    if not (first.survey.calls or first.survey.multiply_adds or first.history.losses):
        said = first.output.strip().splitlines()[-1:] if failure.kind == "exit" else []
        if failure.kind == "exit" or not failure.is_check:
            how = ": ".join([failure.text, *said])
            return f"The {noun} ended before it did any work in torch, with {how}"
    return None


def no_16_bits(outcome: Outcome) -> str | None:
    if outcome.survey.calls:
        return None
    if outcome.survey.asks_for_cuda:
        return 'It did no 16-bit arithmetic: without a GPU, autocast("cuda") needs the emulation.'
    return "It did no 16-bit arithmetic."


def comes_and_goes(noun: str, before: Failure | None, now: Failure | None) -> str:
    ends = [f"failed with {failure.text}" if failure else "passed" for failure in (before, now)]
    return (
        f"The failure comes and goes, so no run can show its cause: with the seeds fixed, the "
        f"{noun} {ends[0]}, and then {ends[1]}. Look for an unseeded generator, a clock or a race. "
        "It can also depend on torch.compile, which the first two runs switch off."
    )


def fails_in_fp32(noun: str, baseline: Outcome, fp32: Outcome, is_same: bool) -> tuple[str, str]:
    crashes = fp32.failure is not None and not fp32.failure.is_check
    if (span := fp32.survey.leftover) and not crashes:
        place = name_of_line(span.file, span.line, cell_number(span.file))
        return "unclear", (
            f"The {noun} fails in fp32 too, but that run still met a 16-bit tensor, at {place}. It "
            "was made where bisect cannot reach, such as in a file, in NumPy, in TorchScript or "
            "before the run. Make it fp32 at its source, and try again."
        )
    if not is_same:
        return "not_precision", (
            f"The {noun} fails in fp32 too, although at another check. So it has a fault that 16 "
            "bits do not cause. Fix that first, and run bisect again: there may be a second one."
        )
    sentence = f"The {noun} fails in fp32 too, so 16-bit arithmetic is not the cause."
    if span:
        sentence += " It also reads 16-bit data, whose rounding fp32 cannot undo."
    return "not_precision", " ".join(filter(None, [sentence, no_16_bits(baseline)]))


def scaler(
    noun: str, passed: dict[str, bool], history: History, scale: float, ratio: float | None
) -> str:
    ways = {
        "without the scaler": passed[NO_SCALER],
        f"from a loss scale of {scale:g}": passed[OTHER_SCALE],
    }
    sentences = []
    if cures := " and ".join(way for way, passes in ways.items() if passes):
        sentences.append(f"The {noun} passes in 16 bits {cures}.")
    if not passed[FP32]:
        alone = "" if cures else ", and passes there without the scaler"
        sentences.append(f"With the scaler it fails in fp32 too{alone}.")
    if ratio:
        sentences.append(
            f"In fp32, loss scales of {history.scales[0]:g} and {scale:g} must give the same "
            f"gradient, but the optimizer gets two whose norms differ by a factor of {ratio:.3g}."
        )
    elif history.skipped and passed[FP32]:
        sentences.append(
            f"As it is, the scaler skips {history.skipped} of {history.scaler_steps} steps, and "
            "fp32 only hides the fault by skipping none. Check what the loop does on such a step."
        )
    return " ".join(sentences)


def only_16_bits_reach(noun: str, failure: Failure) -> str:
    file, line = failure.place or ("", 0)
    place = name_of_line(file, line, cell_number(file))
    return (
        f"The {noun} passes in fp32, but {failure.kind} is not a numerical error. It comes from "
        f"code that only a 16-bit run reaches: {place}."
    )


def cured(noun: str, lines: list[Line], is_cache: bool) -> str:
    if is_cache:
        return f"The {noun} passes when autocast does not cache its 16-bit copies of the weights."
    return f"The {noun} passes with {_counted(lines)} in fp32."


def remarks(result: Bisection, stopped_early: bool) -> list[str]:
    """On a patch."""
    notes = []
    if any(line.modules for line in result.lines):
        notes.append("Those parts were enough for this run's data. Other data may need more.")
    if stopped_early and sum(len(line.modules) or 1 for line in result.lines) > 1:
        notes.append("To save runs, the search did not test whether each of them is needed.")
    casts = any(_CAST.search(line.source) and not line.modules for line in result.lines)
    if casts and "in_fp32" in (result.patch or ""):
        notes.append(
            "In the block a cast to 16 bits gives fp32, so you could also remove the cast."
        )
    if result.controls.get("bf16"):
        notes.append("It also passes in bf16, which is the simpler fix if your GPU has that.")
    return notes


def without_patch(noun: str, lines: list[Line], fp32: Failure | None) -> tuple[str, str]:
    if lines:
        return (
            "precision",
            f"{cured(noun, lines, False)} No patch to your files was found for that.",
        )
    if fp32 is None:
        return "precision", (
            f"The {noun} fails in 16 bits and passes in fp32, but no set of up to {MOST_LINES} "
            "lines was found that cures it."
        )
    return "unclear", (
        f"In fp32 the {noun} fails in another way, and no set of lines was found that cures it. "
        "Make it able to run in fp32, and try again."
    )


def so_far(edits: list[Edit], sources: Sources) -> str:
    names = []
    for edit in edits[:SHOWN_PLACES]:
        file, line, _ = answer.statement_of(edit, sources)
        place = name_of_line(file, line, cell_number(file))
        names.append(edit.name if isinstance(edit, Island | Kept) else place)
    more = f"; and {len(edits) - len(names)} more" if edits[SHOWN_PLACES:] else ""
    return f"So far, the fewest places that passed in fp32 are: {'; '.join(names)}{more}."


def _counted(lines: list[Line]) -> str:
    modules = sum(len(line.modules) for line in lines)
    if any("" in line.modules for line in lines):
        return "its whole model"
    if all(line.modules for line in lines):
        return f"{modules} part{'s' if modules > 1 else ''} of its model"
    unit = "statement" if any("\n" in line.source for line in lines) else "line"
    return f"{len(lines)} {unit}{'s' if len(lines) > 1 else ''}"
