import math

import pytest
import torch

import ampteach
from ampteach.precision.formats import FORMATS
from ampteach.teaching.widgets.numbers import headline


@pytest.mark.parametrize("text", ["65520", "2**-24", "4,095", "0", "-0", "nan", "-inf", "1e300"])
def test_each_number_gives_a_table_and_a_chart(text):
    explorer = ampteach.explore("numbers")
    before = explorer.picture.value
    explorer.text.value = text
    assert explorer.status.value.startswith("Read as")
    assert explorer.table.value.count("<tr>") == 6
    assert "base64" in explorer.picture.value and explorer.picture.value != before


def test_bad_text_is_shown_as_text_and_reset_recovers():
    explorer = ampteach.explore("numbers")
    explorer.text.value = "<img src=x>"
    assert "&lt;img src=x&gt;" in explorer.status.value and explorer.picture.value == ""
    explorer.reset_button.click()
    assert "becomes 0 in fp16" in explorer.picture.value


@pytest.mark.parametrize(
    ("text", "headline"),
    [
        ("65519.99", "65519.99 overflows in fp8 e5m2"),
        ("65520", "65520 overflows in fp16, fp8 e5m2"),
        ("448", "448 is stored as a normal number in every format"),
        ("460", "460 rounds to the largest value in fp8 e4m3."),
        ("463", "463 rounds to the largest value in fp8 e4m3."),
        ("0.001", "0.001 rounds to the smallest non-zero value in fp8 e4m3."),
        ("0.01", "0.01 rounds to a subnormal in fp8 e4m3."),
    ],
)
def test_the_headline_is_about_the_number_as_typed(text, headline):
    explorer = ampteach.explore("numbers")
    explorer.text.value = text
    assert headline in explorer.picture.value


def test_the_headline_says_what_e4m3_does_beyond_its_range():
    explorer = ampteach.explore("numbers")
    explorer.text.value = "1000"
    stored = torch.tensor(1000.0).to(torch.float8_e4m3fn).item()  # differs between versions
    fate = "is clamped to the largest value" if stored == 448 else "overflows"
    assert f"1000 {fate} in fp8 e4m3" in explorer.picture.value


def edges():
    """Numbers on and just beside each format's limits, and the ties of rounding around them."""
    for dtype in FORMATS.values():
        info = torch.finfo(dtype)
        tiny, spacing = info.smallest_normal * info.eps, info.eps * 2 ** int(math.log2(info.max))
        low = (tiny / 2, tiny, 3 * tiny, info.smallest_normal - tiny / 2, info.smallest_normal)
        for edge in (*low, *(info.max + n * spacing / 4 for n in range(-1, 5))):
            yield from (edge * (1 + nudge) for nudge in (-1e-3, -1e-6, 0, 1e-6, 1e-3))


def what_torch_does(number, dtype):
    info = torch.finfo(dtype)
    size, stored = abs(number), abs(torch.tensor(number, dtype=torch.float64).to(dtype).item())
    if not math.isfinite(stored):
        return "overflows"
    if stored == 0:
        return "becomes 0"
    if size > info.max:
        # Half the number lies inside the range, where a cast can only round.
        rounded = 2 * torch.tensor(size / 2, dtype=torch.float64).to(dtype).item()
        return f"{'rounds' if rounded == info.max else 'is clamped'} to the largest value"
    if size < info.smallest_normal * info.eps:
        return "rounds to the smallest non-zero value"
    if stored < info.smallest_normal:
        return "is an exact subnormal" if stored == size else "rounds to a subnormal"
    return None


@pytest.mark.parametrize("sign", [1, -1])
def test_the_headline_says_what_torch_does_in_every_format(sign):
    for number in (sign * size for size in (*edges(), *(1.7**n for n in range(-210, 180)))):
        expected = {name: what_torch_does(number, dtype) for name, dtype in FORMATS.items()}
        typed, _, text = headline(number).partition(" ")
        said = dict.fromkeys(FORMATS)
        if text != "is stored as a normal number in every format":
            for words, names in (clause.split(" in ") for clause in text.split("; ")):
                said |= dict.fromkeys(names.split(", "), words)
        assert (float(typed), said) == (number, expected)
