import re
import runpy
from pathlib import Path

import pytest

from ampteach import cases, fixes

DOCS = Path(__file__).parent.parent / "docs"
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in sorted(DOCS.glob("*.md"))
    for number, code in enumerate(re.findall(r"(?s)```python\n(.*?)```", page.read_text("utf-8")))
}


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.slow
def test_an_example_checks_itself_and_runs(name, tmp_path):
    assert "assert " in EXAMPLES[name]
    file = tmp_path / "example.py"  # bisect reads the source of what it runs
    file.write_text(EXAMPLES[name], "utf-8")
    runpy.run_path(str(file), run_name="__main__")


@pytest.mark.parametrize("name", cases.NAMES)
def test_the_reference_names_every_variant_and_parameter(name):
    row = re.search(rf"(?m)^\| `{name}` \|.*", (DOCS / "reference.md").read_text("utf-8"))[0]
    case = cases.find(name)
    words = {*case.variants, *(p.name for p in case.parameters)} - {"broken", "fixed", "steps"}
    assert [word for word in words if f"`{word}`" not in row] == []


def test_every_fix_is_documented():
    page = (DOCS / "fixes.md").read_text("utf-8")
    assert [n for n in fixes.__all__ if f"`{n}" not in page] == []
