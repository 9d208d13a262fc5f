"""What `bisect` found, as data. docs/bisect.md describes the format."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ampteach.diagnose.bisect.reporting import display
from ampteach.diagnose.report import Finding

FORMAT_VERSION = 1
# The keys of `controls`, besides "bf16" and "fp16".
FP32, FP32_WITHOUT_SCALER = "fp32", "fp32 and no scaler"
NO_SCALER, OTHER_SCALE, NO_CACHE = "no scaler", "another loss scale", "no weight cache"


@dataclass
class Line:
    """A statement that must run in fp32. With `modules`, only those that it calls or casts."""

    file: str
    line: int
    source: str
    modules: list[str] = field(default_factory=list)
    cell: int | None = None  # the execution count of the notebook cell that `file` stands for


@dataclass(repr=False)
class Bisection:
    """`verdict` is "passes", "precision", "scaler", "not_precision" or "unclear"."""

    verdict: str = "unclear"
    controls: dict[str, bool] = field(default_factory=dict)  # whether each passed
    lines: list[Line] = field(default_factory=list)
    patch: str | None = None
    runs: int = 0
    summary: str = ""
    symptom: str | None = None
    details: dict[str, str] = field(default_factory=dict)  # how each control ended
    share_in_16_bits: float | None = None  # of the matmul work, with the patch
    finding: Finding | None = None  # of watch, if it explains the cure or the scaler's fault
    lesson: str | None = None
    notes: list[str] = field(default_factory=list)
    candidates: int = 0
    seconds: float = 0.0
    emulated: bool = False

    def __repr__(self) -> str:
        return display.text(self)

    def _repr_html_(self) -> str:
        return display.html(self)

    def to_json(self, path: str | Path | None = None) -> str:
        """The result as JSON, which is also written to `path` if one is given."""
        written = json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1)
        if path is not None:
            Path(path).write_text(written + "\n", encoding="utf-8")
        return written
