"""Which settings of a case are recorded. All of them would be up to 28,000 runs."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ampteach.cases.declaration import Case
from ampteach.cases.parameters import Choice, Parameter

MOST_RUNS = 90  # of one case; only what its lesson asks for may go beyond this
Point = tuple[Any, ...]  # a value for each of the case's controls

_CLAUSE_END = re.compile(r"[,.?:;](?:\s|$)| and | with ")
_WORD = re.compile(r"[\w^+-]+(?:\.\d+)?")


def grid(case: Case, suggestions: Sequence[str]) -> list[Point]:
    """The defaults come first. What is needed is always there; the rest fills `MOST_RUNS`."""
    everything = _product(case, {name: case.parameter(name).stops for name in case.controls})
    start = point(case, {})
    if len(everything) <= MOST_RUNS:
        return list(dict.fromkeys([start, *everything]))

    asked = [suggested_values(case, text) for text in suggestions]
    suggested = [_product(case, values) for values in asked]
    variants = variant_points(case)
    chosen = dict.fromkeys(itertools.chain([start], *sweeps(case, start), *suggested, variants))

    # A reader who does not press Reset takes one suggestion's settings into the next.
    carried = [
        _product(case, {**earlier, **later})
        for (earlier, later), text in zip(itertools.pairwise(asked), suggestions[1:], strict=True)
        if not text.startswith("Reset")
    ]
    centres = [*variants, *itertools.chain(*suggested)]
    for extra in itertools.chain(carried, *(sweeps(case, centre) for centre in centres)):
        if len(chosen.keys() | extra) <= MOST_RUNS:
            chosen |= dict.fromkeys(extra)
    return list(chosen)


def point(case: Case, changes: Mapping[str, Any]) -> Point:
    return tuple(changes.get(name, case.parameter(name).default) for name in case.controls)


def variant_points(case: Case) -> list[Point]:
    """The variants that the controls can be set to."""
    return [
        point(case, variant.changes)
        for variant in case.variants.values()
        if all(
            name in case.controls and value in case.parameter(name).stops
            for name, value in variant.changes.items()
        )
    ]


def sweeps(case: Case, centre: Point) -> Iterator[list[Point]]:
    """For each control, all its stops, while the others stay at `centre`."""
    for place, name in enumerate(case.controls):
        yield [(*centre[:place], stop, *centre[place + 1 :]) for stop in case.parameter(name).stops]


def suggested_values(case: Case, suggestion: str) -> dict[str, list[Any]]:
    """The stops that a suggestion asks for, of each control that it speaks of.

    "Set `lr` to 0.1" asks for that stop, and "lower `lr`" for all. A choice's value, such as
    "`kept`", needs no name beside it.
    """
    asked: dict[str, list[Any]] = {}
    for clause in _CLAUSE_END.split(suggestion):
        words = set(_WORD.findall(clause))
        for parameter in map(case.parameter, case.controls):
            if stops := _stops_meant(parameter, words):
                asked.setdefault(parameter.name, []).extend(stops)
    return asked


def _stops_meant(parameter: Parameter, words: set[str]) -> list[Any]:
    spelt = [stop for stop in parameter.stops if parameter.label(stop) in words]
    if parameter.name in words:
        return spelt or list(parameter.stops)
    has_names = isinstance(parameter, Choice) and isinstance(parameter.default, str)
    return spelt if has_names else []


def _product(case: Case, values: Mapping[str, Iterable[Any]]) -> list[Point]:
    """Defaults are included, since a reader moves one control at a time to get anywhere."""
    axes = (
        dict.fromkeys([case.parameter(name).default, *values.get(name, ())])
        for name in case.controls
    )
    return list(itertools.product(*axes))
