"""What search looks through: every section, and every table row that points to a lesson."""

import json
import posixpath
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

from bs4 import BeautifulSoup, Tag

from website import SITE_SOURCES

Entry = dict[str, str]
LESSONS = r"^notebooks/\d"  # a pattern, for Python and JavaScript
GLOSSARY = "notebooks/glossary.html"
_NOT_PROSE = ".widget, .headerlink, .toctree-wrapper, .tag_hide-cell, math"


def entries(page: str, body: str) -> Iterator[Entry]:
    """`page` is the address of `body`, from the site's root."""
    soup = BeautifulSoup(body, "html.parser")
    for tag in soup.select(_NOT_PROSE):
        tag.extract()
    for row in soup.select("tbody tr"):
        if signposts := list(_signposts(page, row)):
            row.extract()  # its words lead to the lesson, not to the table
            yield from signposts
    for definition in soup.select("dl.py:has(> dt[id])")[::-1]:
        name = str(definition.extract().select("dt[id]")[0]["id"])
        yield {"url": f"{page}#{name}", "heading": name, "text": _text(definition)}
    for section in soup.select("section[id]")[::-1]:  # inner ones first, so each is counted once
        heading = section.extract().select("h1, h2, h3, h4, h5")[0].extract()
        code = " ".join(_text(block.extract()) for block in section.select(".cell, .highlight"))
        content = {"text": _text(section), "code": code}
        if heading.name == "h1":
            yield {"url": page, "title": _text(heading), **content}
        else:
            yield {"url": f"{page}#{section['id']}", "heading": _text(heading), **content}


def _signposts(page: str, row: Tag) -> Iterator[Entry]:
    """A row of the checklist, say. Its first cell that is not a link is what a reader has seen."""
    cells = [_text(cell) for cell in row.select("td") if not cell.select("a")]
    for link in row.select("a.internal[href]"):
        url = posixpath.normpath(posixpath.join(posixpath.dirname(page), str(link["href"])))
        if re.match(LESSONS, url) and ".html" in url and cells:
            yield {"url": url, "symptom": cells[0], "advice": " · ".join(filter(None, cells[1:]))}


def _text(tag: Tag) -> str:
    return " ".join(tag.get_text().split())


def write(path: Path, found: list[Entry]) -> None:
    """A script rather than JSON, which a browser would refuse to load from a folder."""
    synonyms = tomllib.loads((SITE_SOURCES / "synonyms.toml").read_text("utf-8"))
    content = {"entries": found, "synonyms": synonyms, "lessons": LESSONS, "glossary": GLOSSARY}
    path.write_text(f"const searchable = {json.dumps(content, ensure_ascii=False)};\n", "utf-8")
