"""In JupyterLab, a link leads from the reader's folder to a definition, and on to its lesson."""

import nbformat
import pytest

pytest.importorskip("playwright", reason="the browser test needs: pip install playwright")

from playwright.sync_api import expect
from support import browser

from link_glossary import with_links

pytestmark = pytest.mark.slow
expect.set_options(timeout=browser.PATIENCE * 1000)


def test_a_term_leads_to_its_definition_and_on_to_its_lesson(tmp_path):
    (text,) = with_links(["Use stochastic rounding on tensor cores."])
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_markdown_cell(text)], metadata=kernel)
    with browser.jupyterlab(tmp_path) as server, browser.laptop() as page:
        nbformat.write(book, f"{server['root_dir']}/mine.ipynb")
        page.goto(f"{server['url']}lab/tree/mine.ipynb?token={server['token']}")
        browser.wait_until_idle(page)

        def follow(link, heading):
            page.get_by_role("link", name=link).click()
            expect(page.get_by_role("heading", name=heading)).to_be_in_viewport()

        follow("tensor cores", "Tensor core")  # the glossary is not open yet
        browser.command(page, "docmanager:open", path="mine.ipynb")
        follow("stochastic rounding", "Stochastic rounding")
        follow("lesson 08: Round at random", "Round at random")
