"""Build the static site from the saved notebooks, the docs pages and the docstrings.

Usage: python scripts/build_site.py [FOLDER]    (default: site)

The sources are written for GitHub and JupyterLab, so Sphinx is given an adapted copy.
"""

import re
import shutil
import sys
import tempfile
from pathlib import Path

import nbformat
from sphinx.cmd.build import build_main

ROOT = Path(__file__).parent.parent
SECTIONS = {
    "Lessons": "notebooks/*",
    "Using the course": "docs/checklist docs/instructors docs/watch docs/fixes docs/full_size",
    "Reference": "docs/reference api docs/emulation docs/ranks docs/verify",
    "The project": "docs/evidence docs/measurements docs/contributing data/README",
}
WIDGET_NOTE = (
    "*In JupyterLab, this cell shows controls and a live figure. They need a running kernel: "
    "[install the course](../index.md) to use them.*"
)


def with_site_anchors(markdown: str) -> str:
    """JupyterLab keeps a heading's capitals and commas in its anchor; MyST does not."""

    def slug(link: re.Match[str]) -> str:
        return ".ipynb#" + re.sub(r"[^\w-]", "", link[1].lower())

    return re.sub(r"\.ipynb#([^)]+)", slug, markdown).replace("../README.md", "../index.md")


def adapt_notebook(path: Path) -> None:
    book, cells = nbformat.read(path, as_version=4), []
    for cell in book.cells:
        cells.append(cell)
        if cell.cell_type == "markdown":
            cell.source = with_site_anchors(cell.source)
            continue
        if "check" in cell.metadata.get("tags", ()):
            cell.metadata.tags = ["hide-cell"]
            cell.metadata.mystnb = {
                "code_prompt_show": "Show the check",
                "code_prompt_hide": "Hide the check",
            }
        for output in cell.outputs:
            if "image/png" in output.get("data", {}):
                cell.metadata.mystnb = {"image": {"alt": output.metadata["image/png"]["alt"]}}
        if "ampteach.explore(" in cell.source:
            cells.append(nbformat.v4.new_markdown_cell(WIDGET_NOTE))
    book.cells = cells
    nbformat.write(book, path)


def api_page() -> str:
    lessons = sorted(path.stem for path in (ROOT / "ampteach/lessons").glob("[a-z]*.py"))
    parts = ["API\n===\n"]
    for module in ("ampteach", "ampteach.fixes", *(f"ampteach.lessons.{name}" for name in lessons)):
        shared = "   :no-index:\n" if ".lessons." in module else ""  # they have names in common
        parts.append(f"{module}\n{'-' * len(module)}\n\n.. automodule:: {module}\n{shared}")
    return "\n".join(parts)


def stage(source: Path) -> None:
    for folder in ("docs", "notebooks"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns(".*"))
    (source / "data").mkdir()
    shutil.copy(ROOT / "data/README.md", source / "data")
    shutil.copy(ROOT / "README.md", source / "index.md")
    for page in source.rglob("*.md"):
        page.write_text(with_site_anchors(page.read_text("utf-8")), "utf-8")
    for notebook in source.glob("notebooks/*.ipynb"):
        adapt_notebook(notebook)
    (source / "api.rst").write_text(api_page(), "utf-8")
    with (source / "index.md").open("a", encoding="utf-8") as index:
        for caption, pages in SECTIONS.items():
            entries = "\n".join(pages.split())
            index.write(
                f"\n```{{toctree}}\n:hidden:\n:glob:\n:caption: {caption}\n\n{entries}\n```\n"
            )


if __name__ == "__main__":
    site = Path(sys.argv[1]) if len(sys.argv) > 1 else ROOT / "site"
    with tempfile.TemporaryDirectory() as work:
        stage(source := Path(work, "source"))
        options = ["-q", "--fail-on-warning", "-c", str(ROOT / "docs/site"), "-d", f"{work}/cache"]
        if code := build_main([*options, str(source), f"{work}/html"]):
            sys.exit(code)
        shutil.copytree(f"{work}/html", site, dirs_exist_ok=True)
    print(f"The site is built: open {site / 'index.html'}")
