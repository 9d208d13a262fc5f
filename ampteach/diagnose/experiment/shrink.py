"""The one search: which few of these places must change, for the subject to be cured?

The candidates come in order of preference. A binary search finds the shortest prefix that cures.
Its last member is needed. If that member does not cure alone, the search is repeated on the
candidates before it. One needed place among n costs log2(n) + 1 trials.

A larger set does not always cure where a smaller one does, so nothing is inferred: the set that is
returned has been tried, and has cured.

Where the places form a chain and only its end can change, `shortest` finds how long an end must be.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def shrink(
    candidates: Sequence[T],
    cures: Callable[[list[T]], bool],
    go_on: Callable[[list[T]], bool] = lambda needed: True,
) -> list[T] | None:
    """A small set of `candidates` that cures, in their order, or None if all of them do not.

    The empty set is taken not to cure. `go_on` is asked before the search for each further member,
    with those found so far. If it says no, the smallest set that has cured is returned.
    """
    needed: list[T] = []
    rest = list(candidates)
    while rest:
        last = _last_of_shortest_prefix(rest, needed, cures)
        if not needed and last == len(rest) - 1 and not cures(rest):  # so far only assumed
            return None
        needed.insert(0, rest[last])
        rest = rest[:last]
        if not rest or cures(needed):
            return needed
        if not go_on(needed):
            return rest + needed
    return None


def shortest(most: int, cures: Callable[[int], bool]) -> int:
    """The least length up to `most` that cures, or 0. Short ones, which cost less, go first."""
    short, long = 0, 1
    while not cures(long):
        if long == most:
            return 0
        short, long = long, min(2 * long, most)
    return bisect_left(range(long), True, lo=short + 1, key=cures)


def _last_of_shortest_prefix(rest: list[T], needed: list[T], cures: Callable[..., bool]) -> int:
    return bisect_left(range(len(rest) - 1), True, key=lambda i: cures(rest[: i + 1] + needed))
