import re
import shutil

import nbformat
import pytest
import torch

from ampteach import lab
from link_glossary import (
    GLOSSARY,
    SPELLINGS,
    lessons,
    link_lesson,
    terms,
    with_links,
    without_links,
)


def markdown(path):
    cells = nbformat.read(path, as_version=4).cells
    return [cell.source for cell in cells if cell.cell_type == "markdown"]


# One cell, since JupyterLab jumps to a heading only once it has drawn every cell above it.
(TEXT,) = markdown(GLOSSARY)
ENTRIES = {entry.partition("\n")[0]: entry for entry in TEXT.split("\n## ")[1:]}


@pytest.mark.parametrize("path", lessons(), ids=lambda path: path.stem)
def test_each_term_is_linked_at_its_first_use(path):
    assert markdown(path) == with_links(markdown(path)), "run scripts/link_glossary.py"


def test_the_glossary_is_an_ordered_list_of_terms():
    def alphabetical(term):
        return re.sub(r"\d+", lambda number: number[0].zfill(2), term.lower())

    assert sorted(ENTRIES) == sorted(terms())
    assert list(ENTRIES) == sorted(ENTRIES, key=alphabetical)
    assert set(SPELLINGS) <= set(ENTRIES)


@pytest.mark.parametrize("term", ENTRIES)
def test_an_entry_can_be_reached_and_leads_on(term):
    assert re.fullmatch(r"[A-Za-z][A-Za-z0-9 -]*", term)  # its anchor needs no escaping anywhere
    assert f"(glossary.ipynb#{term.replace(' ', '-')})" in with_links([f"{term}, {term}s"])[0]
    assert re.search(r"\]\(\d\d_\w+\.ipynb#", ENTRIES[term])
    anchors = {name.replace(" ", "-") for name in ENTRIES}
    assert set(re.findall(r"\]\(#([^)]+)\)", ENTRIES[term])) <= anchors


@pytest.mark.parametrize(
    ("term", "dtype"),
    [("fp16", torch.float16), ("fp8", torch.float8_e4m3fn), ("fp8", torch.float8_e5m2)],
)
def test_a_formats_largest_number_is_torchs(term, dtype):
    assert f" {torch.finfo(dtype).max:,.0f}" in ENTRIES[term]


def test_only_the_first_use_is_linked_and_the_longer_term_wins():
    cells = ["Pure bf16 overflows, and pure bf16 is *bf16*.", "An overflow in bf16."]
    assert with_links(cells) == [
        "[Pure bf16](glossary.ipynb#Pure-bf16) [overflows](glossary.ipynb#Overflow), "
        "and pure bf16 is *[bf16](glossary.ipynb#bf16)*.",
        "An overflow in bf16.",
    ]


def test_a_link_moves_when_an_earlier_use_is_written():
    (old,) = with_links(["A matmul."])
    assert with_links(["Two matmuls.", old]) == [
        "Two [matmuls](glossary.ipynb#Matmul).",
        "A matmul.",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "## What autocast does",
        "| fp16 | NaN |",
        "Use `autocast`, or ``a `NaN` in fp16``.",
        "```python\n# in fp16\n```",
        "$$\\text{sharpness} > 2$$ and $\\text{rank}$",
        "[lesson 08 on bf16](08_bf16.ipynb) and https://example.org/fp16/amp",
        "[the formats](glossary.ipynb#fp16)",
        "<details><summary>The answer</summary>\n\nIt overflows.\n\n</details>",
        "The thread is *Help with autocast causing loss issue*.",
        'It says "Attempting to unscale FP16 gradients".',
        "## Sources and further reading\n\n- A paper on loss scaling.",
        "Restart the kernel. A low-rank update, an activation function, torch.amp, an example.",
    ],
)
def test_what_is_not_a_term_in_prose_is_left_alone(text):
    assert with_links([text]) == [text]


def test_linking_a_file_adds_only_links_and_only_once(tmp_path):
    copy = shutil.copy(lessons()[1], tmp_path / "lesson.ipynb")
    plain = nbformat.read(copy, as_version=4)
    for cell in plain.cells:
        cell.source = without_links(cell.source)
    nbformat.write(plain, copy)

    assert link_lesson(copy) and not link_lesson(copy)
    linked = nbformat.read(copy, as_version=4)
    for cell in linked.cells:
        if cell.cell_type == "markdown":
            cell.source = without_links(cell.source)
    assert linked == plain


def test_the_reader_gets_the_glossary_and_starts_in_a_lesson(tmp_path):
    copies = lab.copy_lessons(tmp_path)
    assert (tmp_path / GLOSSARY.name).read_bytes() == GLOSSARY.read_bytes()
    assert copies[0].name == lessons()[0].name
