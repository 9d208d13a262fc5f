"""Lesson 09's figures: the growth of q·k, where attention goes, and each layer's largest output."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from ampteach.teaching.display import style
from ampteach.teaching.display.limits import Limit, plot_against
from ampteach.teaching.display.style import Picture
from ampteach.training.measurements.attention import attention_of
from ampteach.training.record import Run
from ampteach.training.tasks.cipher import LAG

_PRODUCT = Limit("largest_product", "largest magnitude of q·k", style.FP16_MAX, "fp16's largest")


def plot_logits(runs: Iterable[Run], title: str) -> Picture:
    """Each run's loss, and its largest q·k against fp16's limit."""
    return plot_against(_PRODUCT, runs, title)


@style.styled
def plot_attention(models: Mapping[str, nn.Module], title: str) -> Picture:
    """For one held-out sequence, the head of each model that looks three places back the most."""
    figure = style.new_figure(title, 3.5)
    sentences = []
    panels = figure.subplots(1, len(models), squeeze=False)[0]
    for axes, (label, model) in zip(panels, models.items(), strict=True):
        weights = attention_of(model).cpu()
        on_target = weights.diagonal(-LAG, -2, -1).mean((0, -1))
        image = axes.imshow(weights[0, on_target.argmax()], cmap="Blues", vmin=0, vmax=1)
        last = weights.shape[-1] - 1
        rows = range(LAG, last + 1)
        axes.plot([row - LAG for row in rows], rows, ".", color=style.ORANGE, ms=4)
        axes.set(title=label, xlabel="key's position", ylabel="query's position")
        axes.set(xticks=range(0, last + 1, 5), yticks=range(0, last + 1, 5))
        sentences.append(f"{label}: the mean weight three places back is {on_target.max():.0%}.")
    figure.colorbar(image, ax=figure.axes, label="attention weight", shrink=0.8)
    return style.finish(figure, f"A map of attention for each model. {' '.join(sentences)}")


@style.styled
def plot_peaks(model: nn.Module, call: Callable[[nn.Module], object], title: str) -> Picture:
    """The largest output of each linear layer and embedding during `call(model)`, in fp32."""
    peaks = _peaks(model, call)
    figure = style.new_figure(title, 1.2 + 0.24 * len(peaks))
    axes = figure.subplots()
    colours = [style.RED if peak > style.FP16_MAX else style.BLUE for peak in peaks.values()]
    bars = axes.barh(list(peaks), [math.log2(max(p, 1)) for p in peaks.values()], color=colours)
    axes.bar_label(bars, [f"{peak:,.0f}" for peak in peaks.values()], padding=3)
    top = math.log2(style.FP16_MAX)
    axes.set_xlim(0, max(axes.get_xlim()[1], top) + 3)
    axes.set_xlabel("largest magnitude of the layer's output")
    axes.invert_yaxis()
    style.shade_fp16(axes)
    axes.text(top + 0.2, 0, "above 65,504: inf in fp16", va="center")
    over = [name for name, peak in peaks.items() if peak > style.FP16_MAX]
    return style.finish(figure, f"A bar for each layer. Beyond fp16: {', '.join(over) or 'none'}.")


def _peaks(model: nn.Module, call: Callable[[nn.Module], object]) -> dict[str, float]:
    names = {module: name for name, module in model.named_modules()}
    peaks: dict[str, float] = {}

    def note(layer: nn.Module, inputs: object, output: Tensor) -> None:
        peaks[names[layer]] = output.abs().max().item()

    with ExitStack() as hooks, torch.no_grad():
        for layer in names:
            if isinstance(layer, nn.Linear | nn.Embedding):
                hooks.enter_context(layer.register_forward_hook(note))
        call(model)
    return peaks
