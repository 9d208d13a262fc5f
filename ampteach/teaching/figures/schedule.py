"""The logs of lesson 11's loop, drawn: the loss, the learning rate and the skipped steps."""

from collections.abc import Mapping, Sequence
from typing import Any

from ampteach.errors import UsageError
from ampteach.teaching.display import style
from ampteach.teaching.display.style import Picture

Log = Sequence[Mapping[str, Any]]  # for each step its "loss", "lr" and whether it was "applied"
_VARIANTS = {"fp16": "fixed", "scheduler ignores skips": "broken"}


@style.styled
def plot_logs(logs: Mapping[str, Log], title: str) -> Picture:
    """Both panels count applied updates, so runs that skipped different steps line up."""
    figure = style.new_figure(title, 3.4)
    losses, rates = figure.subplots(1, 2)
    sentences = []
    for label, log in logs.items():
        applied = [entry for entry in log if entry["applied"]]
        if not applied:
            raise UsageError(f'the log "{label}" has no applied update to draw')
        skips = f"{label}, {len(log) - len(applied)} steps skipped"
        look = style.line(_VARIANTS.get(label, label), skips)
        losses.plot([entry["loss"] for entry in applied], **look)
        rates.plot([entry["lr"] for entry in applied], **look)
        first, last = applied[0], applied[-1]
        sentences.append(
            f"{skips}: first learning rate {first['lr']:.2g}, last loss {last['loss']:.2g}."
        )
    losses.set(xlabel="applied update", ylabel="training loss", ylim=(0, None))
    rates.set(xlabel="applied update", ylabel="learning rate", ylim=(0, None))
    figure.legend(handles=losses.lines, loc="outside lower center", ncols=3)
    return style.finish(figure, f"The loss and the learning rate. {' '.join(sentences)}")


@style.styled
def plot_warm_up(logs: Mapping[str, Log], title: str, steps: int = 35) -> Picture:
    """A panel for each log: the learning rate of its first steps, with the skipped ones marked."""
    figure = style.new_figure(title, 3.4)
    panels = figure.subplots(1, len(logs), sharey=True, squeeze=False)[0]
    sentences = []
    for axes, (label, log) in zip(panels, logs.items(), strict=True):
        for applied, name, marker, colour in (
            (False, "skipped step", "x", style.RED),
            (True, "applied update", "o", style.GREEN),
        ):
            rates = {n: e["lr"] for n, e in enumerate(log[:steps]) if e["applied"] == applied}
            axes.plot(list(rates), list(rates.values()), marker, color=colour, ms=4.5, label=name)
        axes.set(title=label, xlabel="step")
        first = next((n for n, entry in enumerate(log[:steps]) if entry["applied"]), None)
        if first is None:
            sentences.append(f"{label}: no update is applied.")
            continue
        rate = log[first]["lr"]
        axes.annotate(
            f"first update,\nat learning rate {rate:.2g}",
            (first, rate),
            (0.56, 0.15),
            textcoords="axes fraction",
            arrowprops={"arrowstyle": "->", "color": style.GREY, "relpos": (0, 0.5)},
        )
        sentences.append(f"{label}: the first update is step {first}, at learning rate {rate:.2g}.")
    panels[0].set(ylabel="learning rate", ylim=(0, None))
    figure.legend(handles=panels[0].lines, loc="outside lower center", ncols=2)
    return style.finish(figure, f"The learning rate of each step. {' '.join(sentences)}")
