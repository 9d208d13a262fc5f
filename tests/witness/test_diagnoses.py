"""watch gives each loop's line, true cause and fix, and is silent once it is fixed."""

from contextlib import nullcontext, suppress
from dataclasses import replace

import pytest
from support import faults
from support.watching import complete, pretend_gpu, slowly

import ampteach

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")


@pytest.fixture(params=["at once", *slowly("queued")], autouse=True)
def _setting(request, monkeypatch):
    if request.param == "queued":
        pretend_gpu(monkeypatch)
    with ampteach.emulate_cuda():
        yield


def watched(loop, *fixed, **options):
    model, optimizer, step = loop.build(*fixed)
    watcher = ampteach.watch(model, optimizer, **options)
    refusals = suppress(RuntimeError, ValueError, TypeError, AssertionError)
    with refusals if fixed == (False,) else nullcontext(), watcher:
        for i in range(loop.steps):
            step(i)
    return complete(watcher)


@pytest.mark.parametrize("name", faults.FAULTY)
def test_the_line_the_cause_and_the_fix(name):
    loop = faults.FAULTY[name]
    report = watched(loop, False)
    assert report.findings, report
    first = report.findings[0]
    assert first.kind == loop.kind, report
    assert first.file == loop.build.__code__.co_filename and first.line in loop.lines, report
    assert loop.says in first.cause and loop.advises in first.fix, report
    assert loop.phase is None or (first.phase, first.module) == (loop.phase, loop.module), report
    assert loop.step in (None, first.step), report
    steps = loop.steps if loop.scored else report.attempted  # one call may take several
    assert all(finding.count <= steps for finding in report.findings), report


@pytest.mark.parametrize("name", faults.FAULTY)
@pytest.mark.slow
def test_no_finding_once_it_is_fixed(name):
    loop = faults.FAULTY[name]
    report = watched(loop if loop.scored else replace(loop, steps=30), True)
    assert not report.findings and (loop.scored or report.applied), report


@pytest.mark.parametrize("level", ["full", "light"])
@pytest.mark.parametrize("name", faults.HEALTHY)
def test_no_finding_on_a_healthy_loop(name, level):
    report = watched(faults.HEALTHY[name], level=level)
    assert report.applied and not report.findings, report
    assert set(report.state.values()) == {"usable"}
