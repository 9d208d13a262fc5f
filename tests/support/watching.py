"""What the tests of `watch` share."""

import pytest

import ampteach
from ampteach.diagnose.core import devices


def pretend_gpu(monkeypatch):
    """Take the paths that a GPU takes: calls wait in a backlog, and readings arrive late."""
    monkeypatch.setattr(devices, "is_remote", lambda tensor: True)


def slowly(*settings):
    """Further settings of a fixture, which `make quick` leaves out."""
    return [pytest.param(setting, marks=pytest.mark.slow) for setting in settings]


def complete(watcher):
    """The report, which must not have had to leave anything out because of an error."""
    report = watcher.report()
    assert [gap for gap in report.not_checked if "Error" in gap] == []
    return report


def watched(built, steps, **options):
    model, optimizer, step = built
    with ampteach.watch(model, optimizer, **options) as watcher:
        for i in range(steps):
            step(i)
    return complete(watcher)


def kinds(report):
    return [finding.kind for finding in report.findings]


def observed(report):
    """The kinds of the observations of a sound run."""
    assert report.findings == [] and set(report.state.values()) == {"usable"}, report
    assert "roll back" not in str(report)
    assert all(seen.fix for seen in report.observations if seen.kind != "lost_updates")
    return [seen.kind for seen in report.observations]
