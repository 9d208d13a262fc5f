"""What stands in for each kind of widget: the data from which docs/site/static draws it."""

import importlib
import json
import math
import sys
from typing import Any

import ipywidgets
import torch
from bs4 import BeautifulSoup

from ampteach import cases
from ampteach.cases.parameters import Number
from ampteach.precision.block_formats import BLOCK_FORMATS
from ampteach.precision.formats import FORMATS, store
from ampteach.teaching.display import curves, style
from ampteach.training.measurements.gradients import EDGES
from website import recordings
from website.explore_cells import ExploreCell
from website.pictures import with_palette

_COLOURS = {name.lower(): getattr(style, name) for name in ("RED", "BLUE", "SKY", "GREY", "BLACK")}


def widget_html(cell: ExploreCell) -> str:
    if cell.name in cases.NAMES:
        kind, data = "runs", recorded_runs(cell.name)
    elif cell.name == "numbers":
        kind, data = "numbers", number_formats()
    else:
        kind, data = "slides", slides(cell)
    text = json.dumps(data | {"colours": _COLOURS}, separators=(",", ":"), allow_nan=False)
    safe = text.replace("<", "\\u003c")
    return (
        f'<div class="widget" data-kind="{kind}" data-name="{cell.name}">'
        f'<script type="application/json">{safe}</script>'
        "<noscript>These controls need JavaScript.</noscript></div>"
    )


def recorded_runs(name: str) -> dict[str, Any]:
    case, recording = cases.find(name), recordings.read(name)
    if recording is None or recording["declaration"] != recordings.declaration(case):
        sys.exit(f"The recorded runs of {name} are missing or stale; run make recordings")
    parameters = [case.parameter(control) for control in case.controls]
    controls = [
        {
            "name": parameter.name,
            "meaning": parameter.meaning,
            "slider": isinstance(parameter, Number),
            "stops": parameter.stops,
            "labels": [parameter.label(stop) for stop in parameter.stops],
        }
        for parameter in parameters
    ]
    return {
        "controls": controls,
        "panels": [{"key": key, "label": curves._NAMES.get(key, key)} for key in case.panels],
        "fp16": {"tiny": style.FP16_TINY, "normal": style.FP16_NORMAL, "max": style.FP16_MAX},
        "edges": list(EDGES),
        **{key: recording[key] for key in ("device", "torch", "seed", "runs")},
    }


def number_formats() -> dict[str, Any]:
    blocks = [
        {
            "name": name,
            "numbers": form.numbers,
            "size": form.size,
            "bitsPerEntry": form.bits_per_entry,
            "powerOfTwo": form.power_of_two,
        }
        for name, form in BLOCK_FORMATS.items()
    ]
    plain = [_format(name, dtype) for name, dtype in FORMATS.items()]
    return {"formats": plain, "blockFormats": blocks}


def _format(name: str, dtype: torch.dtype) -> dict[str, Any]:
    def pattern(number: float) -> int:
        return int(store(number, dtype).bits[1:].replace(" ", ""), 2)

    info = torch.finfo(dtype)
    return {
        "name": name,
        "bits": info.bits,
        "mantissa": -round(math.log2(info.eps)),
        "lowestExponent": round(math.log2(info.smallest_normal)),
        # Formats differ in what they do beyond their range, and so do versions of torch.
        "patterns": {
            "largest": pattern(info.max),
            "overflow": pattern(2 * info.max),
            "inf": pattern(math.inf),
            "nan": pattern(math.nan),
        },
        "hasInf": math.isinf(store(math.inf, dtype).value),
    }


def slides(cell: ExploreCell) -> dict[str, Any]:
    """A lesson's own widget of one slider and one picture, drawn here at each stop."""
    lesson = importlib.import_module(f"ampteach.lessons.{cell.namespace}")
    slider, picture = getattr(lesson, cell.name)().children
    if not isinstance(slider, ipywidgets.SelectionSlider):
        sys.exit(f"The site cannot show {cell.name}: it is not one slider and one picture")
    start, drawn = slider.index, []
    for index in range(len(slider.options)):
        slider.index = index
        (image,) = BeautifulSoup(picture.value, "html.parser").select("img")
        kind, _, png = str(image["src"]).partition(",")
        drawn.append({"alt": image["alt"], "src": f"{kind},{with_palette(png)}"})
    control = {
        "name": slider.description,
        "meaning": "",
        "slider": True,
        "stops": slider.options,
        "labels": [str(option) for option in slider.options],
    }
    return {"control": control, "start": start, "slides": drawn, **recordings.machine()}
