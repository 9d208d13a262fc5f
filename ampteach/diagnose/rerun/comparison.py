"""What `compare` found, as data, text, HTML and a figure. docs/compare.md describes it."""

import html
import importlib
import math
import textwrap
from dataclasses import dataclass
from typing import Any

from ampteach.diagnose.report.data import Finding
from ampteach.diagnose.rerun.distance import percent

_ROWS, _FINDINGS = 5, 3  # shown, of the worst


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

    error: float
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
        try:  # by name, since only the teaching layer may import matplotlib
            depth = importlib.import_module("ampteach.teaching.depth")
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"plot() needs {error.name}, which is not installed; run `python -m pip install "
                "matplotlib`, or print the comparison, which needs only torch",
                name=error.name,
            ) from error
        return depth.plot_depth(self, title)

    def _summary(self) -> str:
        def told(error: float) -> str:
            return (
                f"differs from fp32 by {percent(error)}"
                if math.isfinite(error)
                else "is non-finite"
            )

        parts = [f"With {self.setup}, the output {told(self.error)}."]
        if self.gradient_error is not None:
            scale = f", at a loss scale of {self.loss_scale:g}" if self.loss_scale != 1 else ""
            parts.append(f"The gradient {told(self.gradient_error)}{scale}.")
        return " ".join([*parts, self.verdict])

    def _table(self) -> list[list[str]]:
        def worst(layer: Layer) -> float:
            return max(layer.own or 0.0, layer.own_gradient or 0.0)

        names = ["own", "inherited", "error"]
        if self.gradient_error is not None:
            names += ["own_gradient", "gradient_error"]
        rows = [["module", "type", *names]]
        for layer in sorted(self.layers, key=worst, reverse=True)[:_ROWS]:
            errors = (getattr(layer, name) for name in names)
            cells = ("-" if error is None else percent(error) for error in errors)
            rows.append([layer.module or "(the model)", layer.type, *cells])
        return rows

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
            "\n   ".join(["Largest own errors", *table]),
            "\n   ".join(["Not checked", *self.not_checked]),
        ]
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            inner = (f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells)
            return f"<tr>{''.join(inner)}</tr>"

        head, *body = self._table()
        gaps = "".join(f"<li>{html.escape(line)}</li>" for line in self.not_checked)
        parts = [
            f"<p><b>{html.escape(self._summary())}</b></p>",
            *(finding._repr_html_() for finding in self.findings[:_FINDINGS]),
            f"<p>{self._more()}</p>" if self._more() else "",
            '<p><b>Largest own errors</b></p><table style="margin-left:0">',
            row(head, "th"),
            *(row(cells, "td") for cells in body),
            f"</table><details><summary>Not checked</summary><ul>{gaps}</ul></details>",
        ]
        return "".join(parts)
