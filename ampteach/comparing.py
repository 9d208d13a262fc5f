"""Joins `compare` to its figure. That is drawn by `teaching`, which `diagnose` may not import."""

from typing import Any

from ampteach.diagnose.compare import compare
from ampteach.diagnose.compare.comparison import Comparison

__all__ = ["Comparison", "compare"]


def _draw(result: Comparison, title: str | None) -> Any:
    try:
        from ampteach.teaching.figures.depth import plot_depth
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"plot() needs {error.name}, which is not installed; run `python -m pip install "
            "matplotlib`, or print the comparison, which needs only torch",
            name=error.name,
        ) from error
    return plot_depth(result, title)


Comparison.draw = _draw
