import math
import random

import pytest

from ampteach.diagnose.experiment.shrink import shortest, shrink


@pytest.mark.parametrize("seed", range(40))
def test_it_finds_exactly_the_needed_places(seed):
    draw = random.Random(seed)
    size = draw.randint(1, 200)
    needed, tried = set(draw.sample(range(size), min(draw.randint(1, 4), size))), set()

    def cures(places):
        tried.add(tuple(places))
        return needed <= set(places)

    assert shrink(range(size), cures) == sorted(needed)
    assert len(tried) <= len(needed) * (math.ceil(math.log2(size)) + 1) + 1


def test_of_two_cures_it_takes_the_earlier():
    assert shrink(range(20), lambda places: 17 in places or {3, 5} <= set(places)) == [3, 5]


@pytest.mark.parametrize("size", [0, 1, 2, 9])
def test_no_cure(size):
    assert shrink(range(size), lambda places: False) is None


@pytest.mark.parametrize("seed", range(40))
def test_what_it_returns_has_cured_even_if_more_is_not_better(seed):
    draw, answers = random.Random(seed), {}

    def cures(places):
        return answers.setdefault(tuple(places), draw.random() < 0.5)

    found = shrink(range(12), cures, go_on=lambda needed: len(needed) < 2)
    assert answers[tuple(range(12) if found is None else found)] == (found is not None)


@pytest.mark.parametrize("most", range(1, 12))
def test_the_shortest_end_that_cures(most):
    for needed in range(1, most + 2):
        tried = []

        def cures(length, needed=needed, tried=tried):
            tried.append(length)
            return length >= needed

        assert shortest(most, cures) == (needed if needed <= most else 0)
        assert max(tried) <= min(most, 2 * needed)
