"""Lesson 07's tokenizer: its fault on other seeds, and what the text says of each experiment."""

import re

import nbformat
import pytest
import torch

from ampteach import bundled

CELLS = nbformat.read(bundled.folder("notebooks") / "07_your_own_model.ipynb", as_version=4).cells
pytestmark = pytest.mark.slow


def cell_with(text):
    (source,) = [cell.source for cell in CELLS if text in cell.source]
    return source


@pytest.fixture(scope="module")
def names():
    names, threads = {}, torch.get_num_threads()
    for text in (
        "lesson.start()",
        "def randn(",
        "def tokenize(",
        "def ids_in_use(",
        "def patched(",
    ):
        exec(cell_with(text), names)
    yield names
    torch.set_num_threads(threads)


def defined(source, names):
    copied = dict(names)
    exec(source, copied)
    return copied["tokenize"]


@pytest.mark.parametrize("seed", range(1, 6))
def test_only_bf16_loses_ids_and_the_patch_brings_them_back(names, seed):
    ids_in_use, tokenize = names["ids_in_use"], names["tokenize"]
    ids = ids_in_use(tokenize, seed=seed)
    assert 400 < len(ids) < 600 and ids.max() == 1000
    assert not (ids[ids > 256] % 2).any() and not (ids[ids > 512] % 4).any()
    for dtype in (torch.float16, torch.float32):
        assert len(ids_in_use(tokenize, dtype, seed)) > 900
    assert len(ids_in_use(names["patched"], seed=seed)) > 900


@pytest.mark.parametrize("first", range(6))
def test_a_block_passes_exactly_if_it_holds_the_faulty_line(names, first):
    head, _, rest = cell_with("def tokenize(").partition("x):\n")
    lines = rest.splitlines()
    for end in range(first + 1, 7):
        block = ["    with fixes.in_fp32():", *(f"    {line}" for line in lines[first:end])]
        source = "\n".join([f"{head}x):", *lines[:first], *block, *lines[end:]])
        passes = len(names["ids_in_use"](defined(source, names))) > 900
        assert passes == any("@ PLACES" in line for line in block), block


def test_the_fix_with_integers_works(names):
    (line,) = re.findall(r"with integers: `(.+?)`", cell_with("with integers: `"))
    source = re.sub(r"tokens = .*", line, cell_with("def tokenize("))
    assert len(names["ids_in_use"](defined(source, names))) > 900


def test_the_saved_bisection_names_the_cell_and_no_temporary_file():
    (faulty,) = [cell for cell in CELLS if "def tokenize(" in cell.source]
    line = 1 + faulty.source.partition("@ PLACES")[0].count("\n")
    (cell,) = [cell for cell in CELLS if "= ampteach.bisect(" in cell.source]
    saved = str(cell.outputs)
    assert f"cell [{faulty.execution_count}], line {line}" in saved
    assert not re.search(r"\.py\b|ipykernel", saved)
