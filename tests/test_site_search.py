"""Search, in a real browser: the first result is the lesson that a reader needs."""

import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

pytest.importorskip("playwright", reason="the browser test needs: pip install playwright")

from playwright.sync_api import expect
from support import browser
from support.site import built, served, visit

from website import ROOT

pytestmark = pytest.mark.slow

# Where a symptom has several causes, any of their lessons is right.
PHRASES = {
    "loss not decreasing": "01 03",
    "my loss doesn't go down": "01 03",
    "model is not learning with amp": "01 03",
    "loss stuck": "01 03",
    "weights not updating": "01 03 08",
    "gradients are all zero": "01",
    "vanishing gradients fp16": "01",
    "how does loss scaling work": "01",
    "gradient clipping with GradScaler": "01",
    "gradient accumulation": "01 11",
    "fp16 vs bf16": "01 08",
    "loss explodes after freezing batchnorm": "02",
    "frozen batch norm": "02",
    "loss blows up": "02 05",
    "loss diverges when fine-tuning": "02",
    "GradScaler skips every step": "03",
    "perceptual loss autocast": "03",
    "init_scale": "03",
    "validation loss is nan": "04",
    "nan during inference": "04",
    "model.eval() gives NaN": "04",
    "nan at test time": "04",
    "running_var is inf": "04",
    "batchnorm nan": "04",
    "validaton nan": "04",
    "loss scale goes to zero": "05",
    "scale keeps decreasing": "05",
    "adding a second loss gives nan": "05",
    "contrastive loss": "05",
    "nan with multiple gpus": "06",
    "DDP nan loss": "06",
    "works on one gpu but not on two": "06",
    "SyncBatchNorm higher loss": "06",
    "L-BFGS nan": "06",
    "detect_anomaly": "06",
    "sqrt nan gradient": "07",
    "which line needs fp32": "07",
    "watch finds nothing": "07",
    "low codebook usage in bf16": "07",
    "bfloat16 weights don't change": "08",
    "update smaller than half a ULP": "01 08",
    "RoPE long context": "08",
    "stochastic rounding": "08",
    "attention nan": "09",
    "attention mask -1e9": "09",
    "fully masked row": "09",
    "T5 nan in fp16": "09",
    "float8 training": "10",
    "amp is slower than fp32": "11",
    "no speedup from mixed precision": "11",
    "CUDA out of memory": "11",
}
# These need a GPU, or Apex, to be raised.
QUOTED_ERRORS = {
    "RuntimeError: torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to "
    "autocast. Many models use a sigmoid layer right before the binary cross entropy layer.": "01",
    "RuntimeError: expected scalar type Half but found Float": "01",
    "Gradient overflow.  Skipping step, loss scaler 0 reducing loss scale to 5e-324": "05",
    "ZeroDivisionError: float division by zero": "05",
    "\"_amp_foreach_non_finite_check_and_unscale_cuda\" not implemented for 'BFloat16'": "08",
}


def misuse_scaler(*calls, dtype=torch.float32, backward=True):
    weight = nn.Parameter(torch.ones(1, dtype=dtype))
    optimizer, scaler = torch.optim.SGD([weight]), torch.amp.GradScaler("cpu")
    loss = scaler.scale(weight.float().sum())
    if backward:
        loss.backward()
    for call in calls:
        getattr(scaler, call)(optimizer)


def new_optimizer():
    return torch.optim.SGD(nn.Linear(1, 1).parameters())


def trip_anomaly_mode():
    with torch.autograd.set_detect_anomaly(True):
        torch.zeros(1, requires_grad=True).sqrt().mul(0).backward()


def backward_twice():
    loss = torch.ones(1, requires_grad=True).exp()
    loss.backward()
    loss.backward()


def step_schedule_first():
    warnings.simplefilter("error")
    torch.optim.lr_scheduler.StepLR(new_optimizer(), 1).step()


HALF, FULL = torch.ones(1, 1, 1).half(), torch.ones(1, 1, 1)
RAISED_ERRORS = {
    "fp16 weights": (lambda: misuse_scaler("step", dtype=torch.float16), "01"),
    "unscaled twice": (lambda: misuse_scaler("unscale_", "unscale_"), "01"),
    "unscaled late": (lambda: misuse_scaler("step", "unscale_"), "01"),
    "stepped twice": (lambda: misuse_scaler("step", "step"), "01"),
    "no gradient": (lambda: misuse_scaler("step", backward=False), "01"),
    "never scaled": (lambda: torch.amp.GradScaler("cpu").step(new_optimizer()), "01"),
    "empty state": (lambda: torch.amp.GradScaler("cpu").load_state_dict({}), "01"),
    "mixed product": (lambda: F.linear(HALF, FULL[0]), "01"),
    "mixed convolution": (lambda: nn.Conv1d(1, 1, 1)(HALF), "01"),
    "mixed assignment": (lambda: FULL.clone().index_put_((torch.tensor([0]),), HALF), "01"),
    "backward twice": (backward_twice, "05"),
    "anomaly": (trip_anomaly_mode, "06"),
    "closure": (lambda: torch.amp.GradScaler("cpu").step(new_optimizer(), closure=int), "06"),
    "one value": (lambda: nn.BatchNorm1d(1)(FULL), "06"),
    "numpy": (lambda: FULL.bfloat16().numpy(), "08"),
    "mask": (lambda: HALF.masked_fill(HALF > 0, -1e9), "09"),
    "sampling": (lambda: torch.multinomial(torch.full((2,), torch.nan), 1), "09"),
    "fp8": (lambda: FULL.to(torch.float8_e4m3fn) + FULL, "10"),
    "schedule": (step_schedule_first, "11"),
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with served(built(tmp_path_factory)) as address:
        yield address


@pytest.fixture(scope="module")
def page(site):
    with browser.laptop() as page:
        problems = visit(page, site, "search.html")
        yield page
    assert problems == []


def first_result(page, query):
    """As the form would show it, without building the index again for each query."""
    page.evaluate("query => showResults(query)", query)
    return page.evaluate("document.querySelector('ul.search a')?.getAttribute('href') ?? ''")


def first_lesson(page, query):
    return first_result(page, query).removeprefix("notebooks/")[:2]


@pytest.mark.parametrize(("query", "lessons"), (PHRASES | QUOTED_ERRORS).items())
def test_a_phrase_finds_its_lesson_first(page, query, lessons):
    assert first_lesson(page, query) in lessons.split()


@pytest.mark.parametrize("name", RAISED_ERRORS)
def test_torchs_own_message_finds_its_lesson_first(page, name):
    provoke, lesson = RAISED_ERRORS[name]
    kinds = (RuntimeError, ValueError, TypeError, AssertionError, UserWarning)
    with warnings.catch_warnings(action="ignore"), pytest.raises(kinds) as raised:
        provoke()
    assert first_lesson(page, f"{raised.typename}: {raised.value}") == lesson, raised.value


def test_every_listed_message_finds_the_lesson_beside_it(page):
    rows = re.findall(
        r"(?m)^\| (`.+?`) \|.*\[(\d\d)\]", (ROOT / "docs/errors.md").read_text("utf-8")
    )
    assert len(rows) > 20
    assert [(message, first_lesson(page, message)) for message, _ in rows] == rows


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("checklist", "docs/checklist.html"),
        ("glossary", "notebooks/glossary.html"),
        ("install on windows", "index.html"),
        ("instructor's guide", "docs/instructors.html"),
        ("bisect", "docs/bisect.html notebooks/07_your_own_model.html"),
        ("emulate_cuda", "docs/emulation.html api.html"),
    ],
)
def test_the_manual_is_found_too(page, query, found):
    assert first_result(page, query).partition("#")[0] in found.split()


@pytest.mark.parametrize(("query", "term"), [("ULP", "spacing"), ("denormal", "subnormal")])
def test_another_name_for_a_term_finds_its_definition(page, query, term):
    first_result(page, query)
    assert page.locator(f'ul.search a[href*="glossary.html#{term}"]').count()


@pytest.mark.parametrize(
    "query", ["<img src=x>zzqq", "constructor", "the", "(", "nan " * 5000], ids=len
)
def test_an_odd_query_stays_text(page, query):
    first_result(page, query)
    assert query in page.get_by_role("status").text_content()
    assert page.locator("#search-results img").count() == 0


def test_a_reader_searches_from_a_lesson_and_lands_on_a_section(site, page):
    page.goto(f"{site}notebooks/00_start_here.html")
    page.get_by_role("textbox", name="Search").fill("validation loss is nan")
    page.keyboard.press("Enter")
    page.locator("ul.search a").first.click()
    expect(page.locator("article h1")).to_contain_text("04")
    page.goto(f"{site}search.html")
