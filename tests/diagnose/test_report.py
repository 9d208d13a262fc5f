import json
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import faults, loops
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ampteach
from ampteach import bundled
from ampteach.diagnose.core.faults import KINDS
from ampteach.diagnose.report import Report
from ampteach.training.distributed.ranks import on_ranks


def report_of(name, steps=10, **options):
    model, optimizer, step = faults.FAULTY[name].build(False)
    with ampteach.watch(model, optimizer, **options) as watcher:
        for i in range(steps):
            step(i)
    return watcher.report()


def test_a_finding_has_its_evidence():
    report = report_of("gram_matrix")
    first = report.findings[0]
    assert (first.step, first.op, first.count) == (0, "mm", 10)
    assert first.operands[0].startswith("fp16[32, 16], ") and "in fp32 is finite" in first.cause
    assert first.damage == ["the loss", "a skipped update"]
    assert (report.applied, report.attempted, report.state["weights"]) == (0, 10, "usable")
    assert "g = h @ h.T" in str(report)


@pytest.mark.parametrize(
    ("name", "spoiled"),
    [
        ("nan_target_times_mask", {"weights", "optimizer state"}),
        ("learning_rate_too_high", {"weights", "optimizer state"}),
        ("finite_outlier", {"buffers"}),
        ("every_label_ignored", set()),
    ],
)
def test_what_must_be_rolled_back(name, spoiled):
    assert {k for k, verdict in report_of(name).state.items() if verdict != "usable"} == spoiled


def test_headroom_ranks_the_layers():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    model[0].weight.data.fill_(2), model[1].weight.data.fill_(3000)
    with ampteach.watch(model) as watcher:
        model(torch.ones(1, 1))
    assert [(h.module, h.forward) for h in watcher.report().headroom] == [("1", 6000), ("0", 2)]
    assert "no optimizer step was seen" in str(watcher.report())


def test_json_round_trip(tmp_path):
    report = report_of("nan_target_times_mask")
    report.to_json(tmp_path / "report.json")
    text = (tmp_path / "report.json").read_text()
    assert json.loads(text)["format_version"] == 1 and Report.from_json(text) == report
    with pytest.raises(ValueError, match="upgrade ampteach"):
        Report.from_json('{"format_version": 99}')
    with pytest.raises(ValueError, match="not a report"):
        Report.from_json("[]")


def test_names_and_code_stay_text():
    model = nn.ModuleDict({"<script>": nn.Linear(1, 1)})
    with ampteach.watch(model) as watcher:
        model["<script>"](torch.ones(1, 1))
        model["<script>"](torch.tensor([[math.nan]])).sum().backward()  # <script>
    page = watcher.report()._repr_html_()
    assert "<script>" not in page and page.count("&lt;script&gt;") >= 2


def test_fail_raises_after_the_loop_and_ignore_holds_for_stop_too(level):
    with pytest.raises(ampteach.FaultFound, match="of 10 updates"):
        report_of("every_label_ignored", fail=True, level=level)
    heard, kinds = [], ["empty_mean", "untraced"]
    report = report_of(
        "every_label_ignored", stop=True, ignore=kinds, on_finding=heard.append, level=level
    )
    assert report.attempted == 10 and report.findings == heard == [] and report.ignored
    assert "No finding" not in str(report) and Report.from_json(report.to_json()) == report


def test_a_gate_does_not_replace_the_loops_own_error():
    model, optimizer, step = faults.FAULTY["log_of_zero"].build(False)
    with pytest.raises(KeyError), ampteach.watch(model, optimizer, fail=True):
        step(0)
        raise KeyError


def test_an_ignored_kind_does_not_hide_another():
    model = loops.mlp()
    gate = ampteach.watch(model, fail=True, ignore="scaler_rebuilt")
    with pytest.raises(ampteach.FaultFound, match="lost_updates"), gate:
        for i in range(24):
            loops.amp(model, init_scale=2.0**30)[2](i)


def test_the_headline_never_contradicts_the_state():
    report = report_of("nan_target_times_mask")
    for findings in ({"findings": []}, {"findings": [], "ignored": report.findings}):
        headline = str(replace(report, **findings)).splitlines()[0]
        assert "No finding" not in headline and "See State for the weights" in headline


def test_a_shared_fix_is_said_once_and_the_lesson_is_linked(monkeypatch):
    report = report_of("gram_matrix")
    first = report.findings[0]
    report.findings = [first, replace(first, line=1)]
    monkeypatch.chdir(bundled.folder("notebooks"))
    for shown in (str(report), report._repr_html_()):
        assert shown.count("Make the operands smaller") == shown.count("as for finding 1") == 1
    assert f'<a href="{first.lesson}.ipynb">' in report._repr_html_()


def test_stop_raises_before_the_update():
    model, optimizer, step = faults.FAULTY["nan_target_times_mask"].build(False)
    with (
        pytest.raises(RuntimeError, match="bad_input"),
        ampteach.watch(model, optimizer, stop=True) as watcher,
    ):
        for i in range(10):
            step(i)
    assert (watcher.report().applied, watcher.report().state["weights"]) == (5, "usable")


def test_weights_that_were_bad_from_the_start():
    model, optimizer, step = loops.amp(loops.mlp())
    model[2].weight.data[0, 0] = math.nan
    with ampteach.watch(model, optimizer) as watcher:
        step(0)
    assert "2.weight was non-finite before any update" in watcher.report().findings[0].cause


def test_misuse():
    model = loops.mlp()
    with pytest.raises(ValueError, match="model must be a torch Module"):
        ampteach.watch(torch.optim.SGD(model.parameters()), model)
    with pytest.raises(ValueError, match='did you mean "light"'):
        ampteach.watch(model, level="ligth")
    with pytest.raises(ValueError, match='did you mean "overflow"'):
        ampteach.watch(model, ignore=["overflw"])
    with pytest.raises(ValueError, match="nothing was watched"):
        ampteach.watch(model).report()
    with (
        ampteach.watch(model),
        pytest.raises(ValueError, match="already running"),
        ampteach.watch(),
    ):
        pass


@pytest.mark.parametrize("bad_step", [3, None])
@pytest.mark.slow
def test_under_ddp_the_rank_with_the_bad_data_says_so(bad_step):
    def job(rank, device):
        def loss(model, i):
            x = torch.randn(4, 8) * (1 + 30 * rank)  # the ranks overflow at different scales
            x[0, 0] = math.nan if (rank, i) == (1, bad_step) else 0
            return model(x).float().square().mean()

        model, optimizer, step = loops.amp(DistributedDataParallel(loops.mlp()), loss)
        with ampteach.watch(model, optimizer) as watcher:
            for i in range(20):
                step(i)
        return watcher.report()

    clean, other = on_ranks(job, device=torch.device("cpu"))
    assert not clean.findings and "on rank 0" in str(clean) and 0 < clean.applied < 20
    assert [(f.kind, f.rank) for f in other.findings] == [("bad_input", 1)] * bool(bad_step)


def test_every_kind_is_documented_and_has_its_lesson():
    notebooks = bundled.folder("notebooks")
    page = (notebooks.parent / "docs/watch.md").read_text("utf-8")
    for name, kind in KINDS.items():
        assert f"| `{name}` | {kind.found_when} |" in page, "run scripts/kinds_table.py"
        assert (notebooks / f"{kind.lesson}.ipynb").exists()


@pytest.mark.slow
def test_the_command_runs_a_script_unchanged(tmp_path):
    (tmp_path / "helper.py").write_text(
        "import torch\nmodel = torch.nn.Sequential(torch.nn.Linear(2, 2))"
    )
    (script := tmp_path / "my script.py").write_text(
        "import sys, torch\nfrom helper import model\n"
        "if __name__ == '__main__': print(sys.argv[1:])\n"
        "optimizer = torch.optim.SGD(model.parameters())\n"
        "(0 * model(torch.ones(2))).sqrt().sum().backward()\n"
        "optimizer.step()\nraise ValueError('the end')\n"
    )
    words = ["watch", "--json", str(tmp_path / "r.json"), str(script), "--json", "a b"]
    done = subprocess.run(
        [sys.executable, "-m", "ampteach", *words], capture_output=True, text=True
    )
    assert done.returncode == 1 and "ValueError: the end" in done.stderr
    assert done.stdout.startswith("['--json', 'a b']") and "my script.py, line 5" in done.stdout
    assert Report.from_json((tmp_path / "r.json").read_text()).findings[0].kind == "singularity"


def test_a_report_that_commit_1855f6b_saved_opens_whole():
    text = (Path(__file__).parent.parent / "data/report_version_1.json").read_text("utf-8")
    old, report = json.loads(text), Report.from_json(text)
    new = json.loads(report.to_json())
    for part in ("findings", "headroom"):
        rows = zip(old.pop(part), new[part], strict=True)
        assert new[part] and all(before.items() <= after.items() for before, after in rows)
    assert old.items() <= new.items() and "overflow" in str(report) and report._repr_html_()
