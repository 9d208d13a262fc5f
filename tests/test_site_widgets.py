"""The built site in a real browser, with no kernel and no other host."""

import math
import random
import re

import pytest

pytest.importorskip("playwright", reason="the browser test needs: pip install playwright")

from playwright.sync_api import expect
from support import browser
from support.site import built, served, visit

from ampteach import cases
from ampteach.precision.formats import FORMATS, parse_number, store
from ampteach.teaching.widgets.blocks import block_table
from ampteach.teaching.widgets.numbers import headline, number_table
from website import recordings
from website.explore_cells import explore_cells, notebooks

pytestmark = pytest.mark.slow
HEAVIEST_LESSON = 1_000_000  # bytes, uncompressed, with every script, style and picture
WIDGETS = [(path.stem, cell.name) for path in notebooks() for cell in explore_cells(path)]
RUNS = [(lesson, name) for lesson, name in WIDGETS if name in cases.NAMES]
NUMBERS = [(lesson, name) for lesson, name in WIDGETS if name == "numbers"]
SLIDES = [widget for widget in WIDGETS if widget not in RUNS + NUMBERS]

# For each panel: the points of this run's curve, and how many marks are drawn inside the axes.
DRAWN = """widget => [...widget.querySelectorAll('canvas')].map(Chart.getChart).map(chart => ({
    heights: chart.data.datasets[0].data.map(point => point.y),
    marks: Object.fromEntries(chart.data.datasets.flatMap(({kind}, index) => kind ? [[
        kind, chart.getDatasetMeta(index).data.filter(p => chart.isPointInArea(p)).length
    ]] : []).reverse()),
    axes: ['x', 'y'].map(name => chart.options.scales[name].title.text),
}))"""
SET_ALL = """(widget, grid) => grid.map(stops => {
    const choosers = [...widget.querySelectorAll('.control [name]')];
    const field = chooser => chooser.type === 'range' ? 'valueAsNumber' : 'selectedIndex';
    choosers.forEach((chooser, place) => {
        if (chooser[field(chooser)] === stops[place]) return;
        chooser[field(chooser)] = stops[place];
        chooser.dispatchEvent(new Event('input'));
    });
    const shown = choosers.map(chooser => chooser[field(chooser)]);
    return [shown, widget.querySelector('figcaption').textContent];
})"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return built(tmp_path_factory)


@pytest.fixture(scope="module")
def site(folder):
    with served(folder) as address:
        yield address


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as launched:
        yield launched


@pytest.fixture
def page(chromium):
    with browser.tab(chromium) as opened:
        yield opened


@pytest.fixture
def open_widget(site, page):
    problems = []

    def opened(lesson, name):
        problems.append(visit(page, site, f"notebooks/{lesson}.html"))
        return page.locator(f'.widget[data-name="{name}"]')

    yield opened
    assert problems == [[]]


def type_into(box, text):
    box.fill(text)
    box.press("Enter")


def rows_of(table):
    return table.evaluate(
        "t => [...t.tBodies[0].rows].map(r => [...r.cells].map(c => c.innerText))"
    )


@pytest.mark.parametrize("lesson", [path.stem for path in notebooks()])
def test_a_lesson_is_light_self_contained_and_fits_a_phone(chromium, site, lesson):
    with browser.tab(chromium, browser.PHONE) as page:
        problems = visit(page, site, f"notebooks/{lesson}.html")
        page.wait_for_load_state("networkidle")
        sizes = page.evaluate("performance.getEntries().map(entry => entry.decodedBodySize ?? 0)")
        assert 0 < sum(sizes) < HEAVIEST_LESSON
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
        for part in page.locator(".widget :is(input, select, canvas, img):visible").all():
            box = part.bounding_box()
            assert box["width"] > 0 and box["x"] + box["width"] <= page.viewport_size["width"]
    assert problems == []


@pytest.mark.parametrize("name", ["checklist", "errors"])
def test_a_phone_shows_every_fix_whole(chromium, site, name):
    with browser.tab(chromium, browser.PHONE) as page:
        assert visit(page, site, f"docs/{name}.html") == []
        fixes = page.locator('td[data-column="Fix"]')
        assert fixes.count() == page.locator("tbody tr").count() > 10
        assert "Fix" in fixes.first.evaluate("cell => getComputedStyle(cell, '::before').content")
        cut_off = page.locator("td").evaluate_all(
            """cells => cells.filter(cell => cell.scrollWidth > cell.clientWidth
                || cell.getBoundingClientRect().right > screen.width).map(cell => cell.innerText)"""
        )
        assert cut_off == []


def test_a_formula_is_typeset(site, page):
    assert visit(page, site, "notebooks/02_frozen_batchnorm.html") == []
    top, bottom = (part.bounding_box() for part in page.locator("mfrac").first.locator("> *").all())
    assert top["height"] > 0 and top["y"] + top["height"] <= bottom["y"]


@pytest.mark.parametrize(("lesson", "name"), RUNS)
def test_the_controls_reach_every_recorded_run(open_widget, lesson, name):
    widget, case, recording = open_widget(lesson, name), cases.find(name), recordings.read(name)
    expect(widget).to_contain_text("Recorded, not run now")
    expect(widget).to_contain_text(recording["device"])
    expect(widget.locator("figcaption")).to_have_text(recording["runs"][0]["outcome"])
    stops = [case.parameter(control).stops for control in case.controls]
    grid = [list(map(tuple.index, stops, run["settings"])) for run in recording["runs"]]
    outcomes = [run["outcome"] for run in recording["runs"]]
    assert widget.evaluate(SET_ALL, grid) == list(map(list, zip(grid, outcomes, strict=True)))


@pytest.mark.parametrize(("lesson", "name"), RUNS)
def test_the_figure_has_every_step_and_marks_each_nan_and_skip(open_widget, lesson, name):
    widget, run = open_widget(lesson, name), recordings.read(name)["runs"][0]
    for key, panel in zip(cases.find(name).panels, widget.evaluate(DRAWN), strict=True):
        assert all(panel["axes"])
        if values := run["curves"].get(key):
            base = 2 if key == "scale" else 10
            logarithms = [math.log(value, base) if value else None for value in values]
            assert panel["heights"] == pytest.approx(logarithms)
            assert panel["marks"].get("nonfinite", 0) == values.count(None)
            assert panel["marks"].get("zero", 0) == values.count(0)
            assert panel["marks"].get("skipped", 0) == len(run["skipped"]) * (key == "scale")
        else:
            counts = [round(10**height) for height in panel["heights"][:-1]]
            assert counts == run["histogram"]["counts"]
    assert all(len(c.get_attribute("aria-label")) > 40 for c in widget.locator("canvas").all())


def test_a_reader_moves_types_and_resets(open_widget):
    widget = open_widget("03_init_scale", "init_scale")
    title, box = widget.locator("figcaption"), widget.get_by_label("Type a value for init_scale")
    picture = "canvas => canvas.toDataURL()"
    broken = widget.locator("canvas").first.evaluate(picture)
    expect(title).to_contain_text("All 60 steps were skipped")
    for _ in range(6):
        widget.locator("[name=init_scale]").press("ArrowLeft")
    expect(title).to_contain_text("last scale was 2^10")
    expect(box).to_have_value("2^10")
    expect(widget.get_by_role("status")).to_have_text("The previous run had init_scale 2^11.")
    assert widget.locator("canvas").first.evaluate(picture) != broken

    type_into(box, "500")
    expect(widget.get_by_role("alert")).to_have_text("500 was not recorded; the nearest is 2^9.")
    type_into(box, "<i>1</i>")
    expect(widget.get_by_role("alert")).to_contain_text('"<i>1</i>" is not a number')
    expect(box).to_have_value("2^9")

    widget.get_by_role("button", name="Reset").click()
    expect(title).to_contain_text("All 60 steps were skipped")
    expect(widget).not_to_contain_text("previous run")


def test_a_setting_that_was_not_recorded_is_said_so_and_comes_back(open_widget):
    widget = open_widget("04_batchnorm_nan", "bn_nan")
    outlier, step = (
        widget.get_by_label(f"Type a value for {n}", exact=True)
        for n in ("outlier", "outlier_step")
    )
    type_into(outlier, "4095")
    type_into(step, "30")
    expect(widget.get_by_role("status")).to_contain_text("not recorded with outlier 4095")
    expect(outlier).not_to_have_value("4095")
    expect(step).to_have_value("30")
    type_into(step, "0")
    expect(widget).to_contain_text("Recorded with outlier 4095, outlier_step 0")


def test_the_controls_work_from_a_folder(folder, page):
    page.goto((folder / "notebooks/03_init_scale.html").as_uri())
    page.locator("[name=scaler]").select_option("kept")
    expect(page.locator(".widget figcaption")).to_contain_text("the held-out loss went from")


@pytest.mark.parametrize(("lesson", "name"), SLIDES)
def test_a_lessons_own_slider_changes_its_picture(open_widget, lesson, name):
    widget = open_widget(lesson, name)
    picture, slider = widget.locator("img"), widget.get_by_role("slider")
    before = picture.get_attribute("src")
    slider.press("Home")
    expect(picture).to_have_attribute(
        "alt", re.compile(rf"\b{slider.get_attribute('aria-valuetext')}\b")
    )
    assert picture.get_attribute("src") != before
    assert picture.evaluate("image => image.decode().then(() => image.naturalWidth)") > 0


@pytest.mark.parametrize(("lesson", "name"), NUMBERS)
def test_a_reader_types_numbers(open_widget, lesson, name):
    widget = open_widget(lesson, name)
    box = widget.locator("[name=number]")
    type_into(box, "65520")
    expect(widget.locator("figcaption")).to_contain_text("65520 overflows in fp16")
    assert rows_of(widget.locator("table").first) == number_table(65520).rows

    type_into(box, "<b>1")
    expect(widget.get_by_role("status")).to_contain_text('"<b>1" is not a number')
    expect(widget.locator("canvas")).to_be_hidden()

    type_into(box, "0.1")
    widget.get_by_text("Block formats").click()
    type_into(widget.locator("[name=neighbour]"), "100")
    assert rows_of(widget.locator("details table")) == block_table(0.1, 100).rows
    widget.get_by_role("button", name="Reset").click()
    assert rows_of(widget.locator("details table")) == block_table(1e-8, 1).rows


def awkward_numbers():
    """Powers of two, each format's ties and what lies just beside them, and random numbers."""
    rng = random.Random(0)
    sizes = [2.0**exponent for exponent in range(-152, 131, 3)] + [448, 464, 57344, 65504, 1e300]
    sizes += [10 ** rng.uniform(-span, span) for span in (3, 9, 46) for _ in range(40)]
    ties = []
    for stored in (store(size, dtype) for size in sizes for dtype in FORMATS.values()):
        if stored.above is not None:
            ties.append((stored.value + stored.above) / 2)
    near = [tie * (1 + nudge) for tie in sorted(set(ties)) for nudge in (-1e-6, 0, 1e-12, 1e-6)]
    chosen = [*sizes, *near, 65519.99, 65520, 61440, 460, 463, 465, 480, 0.001, 65519.995]
    return [0.0, -0.0, math.inf, -math.inf, math.nan, *(rng.choice((1, -1)) * x for x in chosen)]


def test_the_page_rounds_as_torch_does(open_widget):
    numbers = awkward_numbers()
    tables = open_widget(*NUMBERS[0]).evaluate(
        """(widget, texts) => {
            const {formats} = JSON.parse(widget.firstChild.textContent);
            return texts.map(text => formats.map(format => numberRow(parseNumber(text), format)));
        }""",
        [repr(number) for number in numbers],
    )
    for number, rows in zip(numbers, tables, strict=True):
        assert rows == number_table(number).rows, number


def test_the_page_titles_a_number_as_the_package_does(open_widget):
    numbers = awkward_numbers()
    titles = open_widget(*NUMBERS[0]).evaluate(
        """(widget, texts) => {
            const {formats} = JSON.parse(widget.firstChild.textContent);
            return texts.map(text => headline(parseNumber(text), formats));
        }""",
        [repr(number) for number in numbers],
    )
    for number, title in zip(numbers, titles, strict=True):  # the languages write numbers apart
        assert title.partition(" ")[2] == headline(number).partition(" ")[2], number


def test_the_page_fills_blocks_as_the_package_does(open_widget):
    rng = random.Random(0)
    pairs = [(0, 0), (0, 1), (1e-20, 1e-19), (1e-45, 0), *((n / 4, 6) for n in range(-25, 26))]
    pairs += [(rng.uniform(-9, 9), 10 ** rng.uniform(-3, 7)) for _ in range(200)]
    tables = open_widget(*NUMBERS[0]).evaluate(
        """(widget, pairs) => {
            const {blockFormats} = JSON.parse(widget.firstChild.textContent);
            return pairs.map(pair => blockFormats.map(format => blockRow(...pair, format)));
        }""",
        list(map(list, pairs)),
    )
    for pair, rows in zip(pairs, tables, strict=True):
        assert rows == block_table(*pair).rows, pair


def test_the_page_reads_numbers_as_the_package_does(open_widget):
    def reading(text):
        try:
            return parse_number(text)
        except ValueError as error:
            return str(error)

    texts = [" 2 ^ (-24) ", "2⁻²⁴", "−1.5E+3", "-2**2", "1/3", ".5", "0,1", "1,5e-3", "0e5", "-Inf"]
    texts += ["65 504", "65_504", "65\u202f504", "1,000,000", "1,024.5", "65,504", "", "1 2", "1/0"]
    texts += ["0,001", "1,0000", "1234,567", "1.000,500", "1,00,000", "1/1,024", "1,", ","]
    texts += ["0^-1", "9**9**9", "9**99999999", "1e-999", "print(1)", "1" * 99]
    read = open_widget(*NUMBERS[0]).evaluate(
        """(_, texts) => texts.map(text => {
            try { return parseNumber(text) } catch (error) { return error.message }
        })""",
        texts,
    )
    assert read == [reading(text) for text in texts]
