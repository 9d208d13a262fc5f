"""Checks of the widgets' figure, by the boxes around its texts."""

import itertools

from ampteach.teaching.widgets import live_chart


def collisions(panels):
    """In the figure last drawn for `panels`: the texts that overlap, or that leave the figure."""
    canvas = live_chart._canvas(panels)
    figure, renderer = canvas.figure, canvas.get_renderer()
    texts, boxes = list(figure.texts), []
    for axes in filter(lambda axes: axes.get_visible(), figure.axes):
        boxes.append(("a panel", axes.bbox))
        for axis in (axes.xaxis, axes.yaxis):
            low, high = axis.get_view_interval()
            ticks = zip(axis.get_majorticklocs(), axis.get_majorticklabels(), strict=True)
            texts += [axis.label, *(label for at, label in ticks if low <= at <= high)]
    boxes += [(t.get_text(), t.get_window_extent(renderer)) for t in texts if t.get_text()]
    boxes += [("the legend", legend.get_window_extent(renderer)) for legend in figure.legends]
    pairs = itertools.combinations(boxes, 2)
    found = [f"{a} overlaps {b}" for (a, one), (b, other) in pairs if one.overlaps(other)]
    inside = figure.bbox.contains
    return found + [
        f"{a} is cut off" for a, box in boxes if not inside(*box.min) & inside(*box.max)
    ]
