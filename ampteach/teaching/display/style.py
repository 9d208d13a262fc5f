"""The look that every figure shares, and the picture that a figure becomes."""

import base64
import html
import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, ParamSpec

import matplotlib as mpl
import torch
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, MultipleLocator

P = ParamSpec("P")

FP16_MAX = torch.finfo(torch.float16).max
FP16_NORMAL = torch.finfo(torch.float16).smallest_normal
FP16_TINY = 2.0**-24

# Okabe and Ito's palette, which stays distinct for colour-blind readers.
RED, GREEN, BLUE, PINK = "#D55E00", "#009E73", "#0072B2", "#CC79A7"
ORANGE, SKY, BLACK, GREY = "#E69F00", "#56B4E9", "#222222", "#8C8C8C"

_VARIANTS = {
    RED: "broken unmeasured spike_unclamped outlier_tensor",
    GREEN: "fixed recalibrated spike_clamped outlier_block",
    BLUE: "fp32 outlier_fp32",
    PINK: "bf16 high_lr",
    BLACK: "bn_training clean main_only one_rank undivided stochastic fused",
    ORANGE: "low_lr low_scale island two_optimizers unsynced kahan outlier_row fp16",
    SKY: "clipped vgg_fp32 side_statistics balanced as_posted kept_apart half by_hand",
}
_COLOURS = {name: colour for colour, names in _VARIANTS.items() for name in names.split()}

WIDTH, DPI = 8.6, 120
LINE_WIDTH = 1.5
TITLE: Any = {"x": 0.008, "ha": "left", "fontsize": 11, "fontweight": "bold"}
_RC: Any = {
    "font.size": 9.5,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": LINE_WIDTH,
    "text.parse_math": False,  # a reader's label is text, dollar signs and all
}


def colour(variant: str) -> str:
    """A variant's colour, which is the same throughout the course."""
    return _COLOURS.get(variant, GREY)


def line(variant: str, label: str) -> dict[str, Any]:
    """How a variant's line looks. fp32 is wide and pale, since other runs often lie on it."""
    width = {"lw": 4, "alpha": 0.35} if variant == "fp32" else {"lw": LINE_WIDTH}
    return {"color": colour(variant), "label": label, **width}


@dataclass(frozen=True, repr=False)
class Picture:
    """A finished figure and its alt text. A notebook shows it when it ends a cell."""

    png: bytes
    alt: str

    def _repr_html_(self) -> str:
        # JupyterLab ignores a PNG's alt text, and prefers this form.
        source = f"data:image/png;base64,{base64.b64encode(self.png).decode()}"
        style = f"width:{WIDTH * 100:.0f}px;max-width:100%"
        return f'<img alt="{html.escape(self.alt)}" style="{style}" src="{source}">'

    def _repr_png_(self) -> tuple[bytes, dict[str, Any]]:
        return self.png, {"width": round(WIDTH * 100), "alt": self.alt}

    def __repr__(self) -> str:
        return f"Figure: {self.alt}"


def styled(draw: Callable[P, Picture]) -> Callable[P, Picture]:
    """Draw in the course's style, whatever the reader's matplotlib settings are."""

    @wraps(draw)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Picture:
        with mpl.rc_context():
            mpl.rcdefaults()
            mpl.rcParams.update(_RC)
            return draw(*args, **kwargs)

    return wrapper


def new_figure(title: str, height: float = 3.4) -> Figure:
    """A figure outside pyplot, so that nothing keeps it alive or shows it twice."""
    figure = Figure((WIDTH, height), DPI, facecolor="white", layout="constrained")
    figure.suptitle(title, wrap=True, **TITLE)
    return figure


def finish(figure: Figure, description: str) -> Picture:
    buffer = io.BytesIO()
    FigureCanvasAgg(figure).print_figure(buffer, format="png", metadata={"Software": None})
    return Picture(buffer.getvalue(), f"{figure.get_suptitle().rstrip('.')}. {description}")


def power(base: int, exponent: float) -> str:
    raised = f"{exponent:.0f}".translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))
    if base == 10 and -3 <= exponent <= 4:
        return f"{10.0**exponent:g}"
    return "1" if exponent == 0 else f"{base}{raised}"


def log_ticks(axis: Axis, base: int = 10) -> None:
    """Label an axis on which logarithms were drawn. It is far faster than a log scale."""
    low, high = sorted(axis.get_view_interval())
    if base == 10 and high - low < 2.5:
        round_values = (1, 1.5, 2, 3, 4, 5, 7) if high - low < 0.9 else (1, 2, 5)
        decades = range(math.floor(low), math.ceil(high))
        ticks = [d + math.log10(m) for d in decades for m in round_values]
        ticks = [t for t in ticks if low <= t <= high]
        axis.set_ticks(
            ticks,
            [
                f"{10**t:.3g}" if t < 3 else f"{10**t:.0f}" if t < 5 else f"{10**t:.0e}"
                for t in ticks
            ],
        )
        return
    wide = base == 2 and high - low > 20
    axis.set_major_locator(
        MultipleLocator(2 ** math.ceil(math.log2((high - low) / 7)))
        if wide
        else MaxNLocator(6, integer=True)
    )
    axis.set_major_formatter(FuncFormatter(lambda exponent, _: power(base, exponent)))


def shade_fp16(axes: Axes) -> None:
    """On an x axis of log2 magnitudes, grey out what fp16 cannot hold."""
    left, right = axes.get_xlim()
    tiny, normal, top = map(math.log2, (FP16_TINY, FP16_NORMAL, FP16_MAX))
    for start, end, alpha in ((left, tiny, 0.3), (max(left, tiny), normal, 0.1), (top, right, 0.3)):
        if start < end:
            axes.axvspan(start, end, color=GREY, alpha=alpha, lw=0, zorder=0)
    axes.set_xlim(left, right)
    log_ticks(axes.xaxis, 2)
