"""A figure of two losses' gradients on the weights that they share."""

from collections.abc import Sequence

import numpy as np

from ampteach.fixes import LossGradients
from ampteach.teaching.display import style
from ampteach.teaching.display.style import Picture


@style.styled
def plot_loss_gradients(measured: Sequence[LossGradients], title: str) -> Picture:
    """Two losses' gradient norms, and the cosine between them, from one measurement a step."""
    figure = style.new_figure(title, 3.3)
    left, right = figure.subplots(1, 2)
    first, second = measured[0].norms
    for name, colour in ((first, style.BLACK), (second, style.ORANGE)):
        with np.errstate(divide="ignore"):
            left.plot(np.log10([m.norms[name] for m in measured]), color=colour, label=name)
    left.set(xlabel="step", ylabel="gradient norm")
    left.legend()
    style.log_ticks(left.yaxis)
    cosines = [m.cosines[first, second] for m in measured]
    right.plot(cosines, color=style.BLUE)
    right.axhline(0, color=style.GREY, ls=":")
    right.set(xlabel="step", ylabel="cosine similarity of the gradients", ylim=(-1, 1))
    right.set_yticks([-1, 0, 1], ["−1: opposed", "0: unrelated", "1: aligned"])
    start = " and ".join(f"{norm:.3g} for {name}" for name, norm in measured[0].norms.items())
    return style.finish(figure, f"Norms start at {start}; mean cosine {np.nanmean(cosines):.2f}.")
