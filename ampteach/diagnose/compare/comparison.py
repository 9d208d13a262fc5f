"""What `compare` found, as data, text, HTML and a figure. docs/compare.md describes it."""

import html
import json
import math
import textwrap
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar

from ampteach.diagnose.compare.flips import Flip
from ampteach.diagnose.experiment.distance import percent
from ampteach.diagnose.report.data import Finding
from ampteach.diagnose.report.html import items

_ROWS, _FINDINGS = 5, 3  # shown, of the worst
_FORMAT_VERSION = 1
_COLUMNS = {
    "own": "the error that the module adds, when its input is correct",
    "inherited": "the error that its input already has",
    "error": "the error of its output",
    "own_gradient": "the error that it adds in backward",
    "gradient_error": "the error of its weights' gradients",
}


def told(error: float) -> str:
    return f"differs from fp32 by {percent(error)}" if math.isfinite(error) else "is non-finite"


@dataclass(frozen=True)
class Layer:
    """One module's relative errors against fp32, the worst over its calls."""

    module: str
    type: str
    own: float | None  # given fp32's input, rounded; None if that input did not fit the dtype
    inherited: float  # of its input
    error: float  # of its output
    own_gradient: float | None = None  # of the gradients that it makes, given fp32's
    gradient_error: float | None = None  # of its weights' gradients


@dataclass(repr=False)
class Comparison:
    """`layers` come in the order in which they returned, and `findings` worst first."""

    draw: ClassVar[Callable[..., Any]]  # set by ampteach.comparing, which may import the figure

    error: float
    errors: dict[str, float]
    mismatches: dict[str, float]
    flip: Flip | None
    layers: list[Layer]
    findings: list[Finding]
    keep_in_fp32: list[str]
    fix: str
    fixed_error: float | None
    gradient_error: float | None
    fixed_gradient_error: float | None
    loss_scale: float | None
    setup: str
    ordinary: float
    verdict: str
    not_checked: list[str]

    def plot(self, title: str | None = None) -> Any:
        """A picture of the error by depth. A notebook shows it; its `png` attribute is the file."""
        return Comparison.draw(self, title)

    def to_json(self, path: str | Path | None = None) -> str:
        """The result as JSON, which is also written to `path` if one is given."""
        content = json.dumps({"format_version": _FORMAT_VERSION, **asdict(self)})
        # JSON has no non-finite numbers, so they become the texts "Infinity" and "NaN".
        written = json.dumps(json.loads(content, parse_constant=str), indent=1)
        if path is not None:
            Path(path).write_text(written + "\n", encoding="utf-8")
        return written

    def _summary(self) -> str:
        parts = [f"With {self.setup},"]
        if self.errors or not self.mismatches:
            worst = max(self.errors, key=self.errors.__getitem__, default="")
            which = f" That is {worst}, the worst of {len(self.errors)} tensors."
            parts.append(f"the output {told(self.error)}.{which * (len(self.errors) > 1)}")
        if any(self.mismatches.values()):
            name, share = max(self.mismatches.items(), key=lambda item: item[1])
            name = "the output" if name == "output" else name
            parts.append(f"{percent(share)} of the entries of {name} differ from fp32.")
            if self.flip and self.fix:  # otherwise a finding tells of it
                parts.append(str(self.flip))
        elif self.mismatches and not self.errors:
            parts.append("every entry of the output is the same as in fp32.")
        if self.gradient_error is not None:
            scale = f", at a loss scale of {self.loss_scale:.10g}" if self.loss_scale != 1 else ""
            parts.append(f"The gradient {told(self.gradient_error)}{scale}.")
        return " ".join([*parts, self.verdict])

    def _table(self) -> list[list[str]]:
        def worst(layer: Layer) -> float:
            return max(layer.own or 0.0, layer.own_gradient or 0.0)

        names = list(self._legend())
        rows = [["module", "type", *names]]
        for layer in sorted(self.layers, key=worst, reverse=True)[:_ROWS]:
            errors = (getattr(layer, name) for name in names)
            cells = ("-" if error is None else percent(error) for error in errors)
            rows.append([layer.module or "(the model)", layer.type, *cells])
        return rows

    def _legend(self) -> dict[str, str]:
        shown = (n for n in _COLUMNS if self.gradient_error is not None or "gradient" not in n)
        return {name: f"{name}: {_COLUMNS[name]}" for name in shown}

    def _more(self) -> str:
        hidden = len(self.findings) - _FINDINGS
        return f"{hidden} more in .findings." if hidden > 0 else ""

    def __repr__(self) -> str:
        rows = self._table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        parts = [
            textwrap.fill(self._summary(), 98, break_long_words=False),
            *(f"{n}. {finding}" for n, finding in enumerate(self.findings[:_FINDINGS], start=1)),
            self._more(),
            "\n   ".join(["Largest own errors", *table, *self._legend().values()]),
            "\n   ".join(["Not checked", *self.not_checked]),
        ]
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            inner = (f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells)
            return f"<tr>{''.join(inner)}</tr>"

        head, *body = self._table()
        parts = [
            f"<p><b>{html.escape(self._summary())}</b></p>",
            *(finding._repr_html_() for finding in self.findings[:_FINDINGS]),
            f"<p>{self._more()}</p>" if self._more() else "",
            '<p><b>Largest own errors</b></p><table style="margin-left:0">',
            row(head, "th"),
            *(row(cells, "td") for cells in body),
            f"</table><p>{'<br>'.join(self._legend().values())}</p>",
            f"<details><summary>Not checked</summary>{items(self.not_checked)}</details>",
        ]
        return "".join(parts)
