import math
import random

import numpy as np
import pytest
import torch

from ampteach.precision.formats import FORMATS, parse_number, store

READINGS = {
    "1e-8": 1e-8,
    "65520": 65520,
    "2**-24": 2**-24,
    "4,095": 4095,
    "-65,504": -65504,
    "1/1,024": 2**-10,
    " 2 ^ (-24) ": 2**-24,
    "2⁻²⁴": 2**-24,
    "−1.5E+3": -1500,
    "-2**2": -4,
    "1/4": 0.25,
    ".5": 0.5,
    "65 504": 65504,
    "65_504": 65504,
    "65\u202f504": 65504,
    "1,000,000": 1e6,
    "1,024.5": 1024.5,
    "0e5": 0,
    "-Inf": -math.inf,
}


@pytest.mark.parametrize(("text", "value"), READINGS.items())
def test_reads_numbers_as_people_type_them(text, value):
    assert parse_number(text) == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a number"),
        ("print(1)", "not a number"),
        ("9**9**9", "not a number"),
        ("1 2", "not a number"),
        ("0,001", "ambiguous; use a point for decimals"),
        ("1,5", "ambiguous"),
        ("1,5e-3", "ambiguous"),
        ("1,0000", "ambiguous"),
        ("1234,567", "ambiguous"),
        ("1.000,500", "ambiguous"),
        ("1,00,000", "ambiguous"),
        ("1/0", "divides by zero"),
        ("9**99999999", "beyond even fp64"),
        ("1e-999", "beyond even fp64"),
        ("1" * 10_000, "too long"),
    ],
    ids=lambda value: value[:12],
)
def test_refuses_the_rest(text, message):
    with pytest.raises(ValueError, match=message):
        parse_number(text)


@pytest.mark.parametrize(
    ("number", "value", "fate"),
    [
        (65503, 65504, "rounded"),
        (65519, 65504, "rounded to the largest"),
        (65519.995, 65504, "rounded to the largest"),
        (65520, math.inf, "overflows"),
        (2**-14, 2**-14, "exact"),
        (2**-24, 2**-24, "exact, subnormal"),
        (4e-8, 2**-24, "rounded to the smallest"),
        (2**-25, 0, "underflows"),
        (1e-7, 2**-23, "rounded, subnormal"),
    ],
)
def test_the_edges_of_fp16(number, value, fate):
    stored = store(number, torch.float16)
    assert (stored.value, stored.fate) == (value, fate)


def test_fp16_agrees_with_numpy():
    rng = random.Random(0)
    for _ in range(200):
        number = float(np.float32(rng.choice([-1, 1]) * 2 ** rng.uniform(-27, 15)))
        stored, half = store(number, torch.float16), np.float16(number)
        assert stored.bits.replace(" ", "") == f"{half.view(np.uint16):016b}"
        neighbours = [float(np.nextafter(half, np.float16(end))) for end in (-np.inf, np.inf)]
        assert [stored.below, stored.above] == neighbours


@pytest.mark.parametrize("dtype", FORMATS.values())
def test_every_format_has_its_edges(dtype):
    info = torch.finfo(dtype)
    assert store(1, dtype).above == 1 + info.eps
    assert store(info.max, dtype).above is None and store(-info.max, dtype).below is None
    assert store(info.max * 2, dtype).fate in ("overflows", "clamped to the largest")
