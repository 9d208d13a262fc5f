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

from website import ROOT, SITE_SOURCES
from website.explore_cells import explore_cells
from website.pictures import with_palette
from website.widgets import widget_html

SECTIONS = {
    "Lessons": "notebooks/[0-9]*",
    "Using the course": (
        "docs/checklist docs/errors docs/questions notebooks/glossary docs/instructors docs/tools "
        "docs/watch docs/compare docs/bisect docs/fixes docs/full_size"
    ),
    "Reference": "docs/reference api docs/emulation docs/ranks docs/verify",
    "The project": (
        "CHANGELOG docs/evidence docs/measurements docs/site docs/contributing data/README"
    ),
}


def with_site_anchors(markdown: str) -> str:
    """JupyterLab keeps a heading's capitals and commas in its anchor; MyST does not."""

    def slug(link: re.Match[str]) -> str:
        return link[1] + re.sub(r"[^\w-]", "", link[2].lower())

    adapted = re.sub(r"(\.ipynb#|\]\(#)([^)]+)", slug, markdown)
    return adapted.replace("../README.md", "../index.md")


def adapt_notebook(path: Path) -> None:
    book, cells = nbformat.read(path, as_version=4), []
    widgets = {cell.index: widget_html(cell) for cell in explore_cells(path)}
    for index, cell in enumerate(book.cells):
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
            if page := output.get("data", {}).get("text/html"):  # a report links to its lesson
                output.data["text/html"] = re.sub(r'(<a href="\w+)\.ipynb"', r'\1.html"', page)
            if "image/png" in output.get("data", {}):
                cell.metadata.mystnb = {"image": {"alt": output.metadata["image/png"]["alt"]}}
                output.data["image/png"] = with_palette(output.data["image/png"])
        if index in widgets:
            cells.append(nbformat.v4.new_markdown_cell(f"```{{raw}} html\n{widgets[index]}\n```"))
    book.cells = cells
    nbformat.write(book, path)


def api_page() -> str:
    lessons = sorted(path.stem for path in (ROOT / "ampteach/lessons").glob("[a-z]*.py"))
    parts = ["API\n===\n"]
    for module in ("ampteach", "ampteach.fixes", *(f"ampteach.lessons.{name}" for name in lessons)):
        shared = "   :no-index:\n" if ".lessons." in module else ""  # they have names in common
        parts.append(f"{module}\n{'-' * len(module)}\n\n.. automodule:: {module}\n{shared}")
    return "\n".join(parts)


def contents() -> dict[str, list[str]]:
    """A page of docs/ that `SECTIONS` does not place goes under Reference."""
    sections = {caption: pages.split() for caption, pages in SECTIONS.items()}
    placed = {page for pages in sections.values() for page in pages}
    written = {f"docs/{path.stem}" for path in ROOT.glob("docs/*.md")}
    sections["Reference"] += sorted(written - placed)
    return sections


def stage(source: Path) -> None:
    for folder in ("docs", "notebooks"):
        left_out = shutil.ignore_patterns(".*", SITE_SOURCES.name)
        shutil.copytree(ROOT / folder, source / folder, ignore=left_out)
    (source / "data").mkdir()
    shutil.copy(ROOT / "data/README.md", source / "data")
    shutil.copy(ROOT / "README.md", source / "index.md")
    shutil.copy(ROOT / "CHANGELOG.md", source)
    for page in source.rglob("*.md"):
        page.write_text(with_site_anchors(page.read_text("utf-8")), "utf-8")
    for notebook in source.glob("notebooks/*.ipynb"):
        adapt_notebook(notebook)
    (source / "api.rst").write_text(api_page(), "utf-8")
    with (source / "index.md").open("a", encoding="utf-8") as index:
        for caption, pages in contents().items():
            entries = "\n".join(pages)
            index.write(
                f"\n```{{toctree}}\n:hidden:\n:glob:\n:caption: {caption}\n\n{entries}\n```\n"
            )


if __name__ == "__main__":
    site = Path(sys.argv[1]) if len(sys.argv) > 1 else ROOT / "site"
    with tempfile.TemporaryDirectory() as work:
        stage(source := Path(work, "source"))
        options = ["-q", "--fail-on-warning", "-c", str(SITE_SOURCES), "-d", f"{work}/cache"]
        if code := build_main([*options, str(source), f"{work}/html"]):
            sys.exit(code)
        shutil.copytree(f"{work}/html", site, dirs_exist_ok=True)
    print(f"The site is built: open {site / 'index.html'}")
