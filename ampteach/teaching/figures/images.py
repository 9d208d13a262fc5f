"""Pictures of the data, and of what models make of it."""

from collections.abc import Mapping

import torch
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch
from torch import Tensor, nn

from ampteach.teaching.display import style
from ampteach.teaching.display.style import Picture
from ampteach.training.tasks.data import CLASSES, fashion_held_out, photo_held_out
from ampteach.training.tasks.evaluate import held_out_logits
from ampteach.training.tasks.scenes import IGNORE, SCENE_CLASSES


def _show(axes: Axes, image: Tensor) -> None:
    pixels = image.detach().float().cpu().nan_to_num().clamp(0, 1).permute(1, 2, 0)
    axes.imshow(pixels.numpy(), cmap="gray_r", vmin=0, vmax=1)
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_visible(False)


def _row_label(axes: Axes, text: str) -> None:
    axes.set_ylabel(text, rotation=0, ha="right", va="center")


@style.styled
def show_batch(images: Tensor, labels: Tensor, title: str) -> Picture:
    """The first images of a batch, with their class and their brightest pixel."""
    figure = style.new_figure(title, 1.8)
    for axes, image, label in zip(figure.subplots(1, 8), images, labels.tolist(), strict=False):
        _show(axes, image / image.max())
        peak = image.max().item()
        axes.set_title(CLASSES[label])
        axes.set_xlabel(
            f"max {peak:.5g}" if peak > 1 else f"max {peak:.2f}",
            color=style.RED if peak > 1 else style.BLACK,
        )
    return style.finish(figure, "Eight small pictures of clothes, with their brightest pixels.")


@style.styled
def show_predictions(models: Mapping[str, nn.Module], title: str) -> Picture:
    """The first held-out image of each class, and below it each model's answer in eval mode."""
    images, labels = fashion_held_out()
    picks = [labels.tolist().index(label) for label in range(len(CLASSES))]
    figure = style.new_figure(title, 1.35 + 0.3 * len(models))
    grid = figure.subplots(1 + len(models), len(picks), height_ratios=[3] + [1] * len(models))
    for axes, pick, name in zip(grid[0], picks, CLASSES, strict=True):
        _show(axes, images[pick])
        axes.set_title(name, fontsize=9)
    scores = []
    for row, (name, model) in zip(grid[1:], models.items(), strict=True):
        right = 0
        for label, (axes, logits) in enumerate(
            zip(row, held_out_logits(model)[picks], strict=True)
        ):
            answer = CLASSES[int(logits.argmax())] if logits.isfinite().all() else "NaN"
            correct = answer == CLASSES[label]
            right += correct
            text, colour = ("✓", style.GREEN) if correct else (answer, style.RED)
            axes.text(
                0.5,
                0.5,
                text,
                color=colour,
                ha="center",
                va="center",
                fontsize=12 if correct else 9,
                in_layout=False,
            )
            axes.set(xticks=[], yticks=[])
            axes.spines[:].set_visible(False)
        _row_label(row[0], name)
        scores.append(f"{name}: {right} of {len(picks)} right.")
    return style.finish(figure, "One picture of each class of clothing. " + " ".join(scores))


@style.styled
def show_upscaled(generators: Mapping[str, nn.Module], title: str) -> Picture:
    """Held-out crops: the small input, what each generator makes of it, and the original."""
    low, high = photo_held_out()
    rows = {"input, 12 px": low}
    with torch.no_grad():
        for name, generator in generators.items():
            rows[name] = generator(low.to(next(generator.parameters()).device))
    rows["target, 24 px"] = high
    figure = style.new_figure(title, 0.4 + 0.8 * len(rows))
    for row, (name, images) in zip(figure.subplots(len(rows), 9), rows.items(), strict=True):
        for axes, image in zip(row, images, strict=False):
            _show(axes, image)
        _row_label(row[0], name)
    return style.finish(figure, f"Crops of a photograph of a cat, in rows: {'; '.join(rows)}.")


@style.styled
def show_scenes(
    images: Tensor, labels: Tensor, title: str, logits: Mapping[str, Tensor] | None = None
) -> Picture:
    """Up to ten crops, their labels, and the class that each set of logits gives to each pixel."""
    colours = dict(enumerate(("white", style.PINK, style.GREEN))) | {IGNORE: style.BLACK}
    palette = torch.zeros(256, 3)
    for label, colour in colours.items():
        palette[label] = torch.tensor(to_rgb(colour))
    maps = {"labels": labels} | {name: x.argmax(1) for name, x in (logits or {}).items()}
    rows = {"crop": images} | {name: palette[x.cpu()].movedim(-1, 1) for name, x in maps.items()}
    figure = style.new_figure(title, 0.75 + 0.75 * len(rows))
    grid = figure.subplots(len(rows), min(len(images), 10), squeeze=False)
    for row, (name, pictures) in zip(grid, rows.items(), strict=True):
        for axes, picture in zip(row, pictures, strict=False):
            _show(axes, picture)
            axes.spines[:].set(visible=True, color="0.7")
        _row_label(row[0], name)
    names = zip(colours.values(), (*SCENE_CLASSES, "255: ignored"), strict=True)
    keys = [Patch(facecolor=colour, edgecolor="0.7", label=name) for colour, name in names]
    figure.legend(handles=keys, loc="outside lower center", ncols=4)
    return style.finish(figure, f"Coloured clothes on photographs, in rows: {'; '.join(rows)}.")
