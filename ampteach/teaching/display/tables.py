"""Small tables that read well in a notebook and as plain text."""

import html
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ampteach.training.record import Run, all_finite


class Table:
    """Rows of values under a header, and perhaps a note below. All is shown as text."""

    def __init__(
        self, header: Sequence[Any], rows: Iterable[Sequence[Any]], note: str = ""
    ) -> None:
        self.header, self.note = [_text(value) for value in header], note
        self.rows = [[_text(value) for value in row] for row in rows]

    def _repr_html_(self) -> str:
        def line(cells: Sequence[str], tag: str) -> str:
            return f"<tr>{''.join(_cell(text, tag) for text in cells)}</tr>"

        body = "".join(line(row, "td") for row in self.rows)
        table = f"<table><thead>{line(self.header, 'th')}</thead><tbody>{body}</tbody></table>"
        return f"{table}<p><small>{html.escape(self.note)}</small></p>" if self.note else table

    def __repr__(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        return f"{table}\n{self.note}" if self.note else table


def _cell(text: str, tag: str) -> str:
    whole = "" if " " in text else ";white-space:nowrap"  # a browser would break 1e-09 at the dash
    return f'<{tag} style="text-align:left{whole}">{html.escape(text)}</{tag}>'


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return (
            "NaN"
            if math.isnan(value)
            else f"{value:,.0f}"
            if 1e3 <= abs(value) < 1e6
            else f"{value:.3g}"
        )
    return "never" if value is None else str(value)


_COLUMNS: dict[str, tuple[str, Callable[[Run], Any]]] = {
    "exploded": ("loss up 10× at step", lambda run: run.exploded_at),
    "nonfinite": ("first NaN or inf at step", lambda run: run.first_nonfinite),
    "nan_losses": ("NaN losses", lambda run: sum(map(math.isnan, run.history["loss"]))),
    "skipped": ("steps skipped", lambda run: f"{run.skips} of {run.steps}"),
    "buffers": ("statistics finite", lambda run: all_finite(run.model.buffers())),
    "eval_loss": ("held-out loss", lambda run: run.metrics["eval_loss"]),
    "accuracy": ("held-out accuracy", lambda run: f"{run.metrics['accuracy']:.0%}"),
    "early_accuracy": ("below position 256", lambda run: f"{run.metrics['early_accuracy']:.0%}"),
    "late_accuracy": ("from 256 on", lambda run: f"{run.metrics['accuracy']:.0%}"),
    "bytes": ("bytes per parameter", lambda run: run.metrics["bytes_per_parameter"]),
    "training_mode": (
        "in training mode",
        lambda run: f"{run.metrics['training_mode_accuracy']:.0%}",
    ),
}


def run_table(runs: Iterable[Run], columns: Sequence[str]) -> Table:
    """One row for each run."""
    header = ["run", *(_COLUMNS[column][0] for column in columns)]
    return Table(header, ([run.label, *(_COLUMNS[c][1](run) for c in columns)] for run in runs))
