"""`on_finding` and `save_to`."""

import gc
import math
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from support import faults, loops
from support.watching import complete, kinds, watched
from torch import nn

import ampteach
from ampteach.diagnose.core.loop.readings import Meter
from ampteach.diagnose.watch import saved_step

BAD_STEP = 30


def test_on_finding_is_called_once_and_during_the_loop(level, lateness):
    model, optimizer, step = faults.FAULTY["every_label_ignored"].build(False)
    calls = []
    with ampteach.watch(model, optimizer, level=level, on_finding=lambda f: calls.append((i, f))):
        for i in range(10):
            step(i)
    ((called_at, finding),) = calls
    assert finding.step == 3 and 3 <= called_at <= 5


def test_a_failing_callback_does_not_end_the_loop():
    def log(finding):
        raise OSError("could not post to /hooks?token=made-up")

    model, optimizer, step = faults.FAULTY["every_label_ignored"].build(False)
    with ampteach.watch(model, optimizer, on_finding=log) as watcher:
        for i in range(6):
            step(i)
    saved = watcher.report().to_json()
    assert watcher.report().attempted == 6 and "OSError" in saved and "token" not in saved


def network(device="cpu"):
    return nn.Sequential(nn.Linear(8, 16), nn.Dropout(), nn.Linear(16, 16), nn.LayerNorm(16)).to(
        device
    )


def long_run(folder, level, device="cpu"):
    """One batch overflows, and with no scaler to skip it, the weights are lost."""
    model, criterion = network(device), nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    x = torch.empty(4, 8, device=device)  # reused, as a prefetcher's buffer is
    with ampteach.watch(level=level, save_to=folder) as watcher:
        for i in range(BAD_STEP + 5):
            start = torch.get_rng_state()
            x.copy_(torch.randn(4, 8).sign() * (60_000 if i == BAD_STEP else 1))
            labels = torch.randint(16, (4,)).to(device)
            if i == BAD_STEP:
                truth = x.cpu().clone(), labels.cpu(), start, model[0].weight.detach().cpu().clone()
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = criterion(model(x).float(), labels)
            loss.backward()
            optimizer.step()
    return complete(watcher), truth


def test_the_first_damaged_step_is_saved_and_can_be_run_again(tmp_path, level, device, capsys):
    report, (x, labels, start, weight) = long_run(tmp_path / "new" / "folder", level, device)
    assert report.saved == str(tmp_path / "new/folder" / f"step_{BAD_STEP}.pt")
    saved = torch.load(report.saved, weights_only=True)
    (call,) = saved["calls"]
    got = call["args"][0], saved["targets"][0][0], saved["random_state"]["cpu"]
    assert all(map(torch.equal, got, (x, labels, start))) and saved["left_out"] == []
    assert torch.equal(call["weights"]["0.weight"], weight)
    assert all(line in str(report) for line in report.replay.splitlines())

    names = {"torch": torch, "ampteach": ampteach, "model": network(device)}
    exec(report.replay, names)
    again = complete(names["watcher"]).findings[0]
    assert again.kind == "overflow" and "overflow" in capsys.readouterr().out
    if level == "full":  # the same dropout mask, so the very same operands
        assert (again.module, again.operands) == (
            report.findings[0].module,
            report.findings[0].operands,
        )


def test_an_earlier_file_stays_and_a_healthy_run_writes_nothing(tmp_path):
    watched(loops.amp(loops.mlp()), 5, save_to=tmp_path)
    assert list(tmp_path.iterdir()) == []
    (mine := tmp_path / f"step_{BAD_STEP}.pt").write_text("mine")
    report, _ = long_run(tmp_path, "light")
    assert mine.read_text() == "mine" and torch.load(report.saved)["step"] == BAD_STEP


def test_what_exceeds_the_limit_is_left_out_and_named(tmp_path, monkeypatch):
    monkeypatch.setattr(saved_step, "STEP_BYTES", 1000)
    report, (x, *_) = long_run(tmp_path, "light")
    (call,) = torch.load(report.saved, weights_only=True)["calls"]
    assert torch.equal(call["args"][0], x) and call["weights"] == {}
    assert "# Not kept: the weights" in report.replay


def test_every_micro_batch_is_kept_and_foreign_objects_are_not(tmp_path, lateness):
    class Model(nn.Linear):
        def forward(self, batch, cache):
            return super().forward(batch["x"])

    model = Model(2, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with ampteach.watch(model, optimizer, level="light", save_to=tmp_path) as watcher:
        for i in range(24):
            batch = {"x": torch.full((1, 2), math.nan if i == 13 else float(i)), "name": "a"}
            model(batch, cache=object()).sum().backward()
            if i % 3 == 2:
                optimizer.step()
    report = complete(watcher)
    assert (report.findings[0].step, report.findings[0].micro_batch) == (4, 1)
    calls = torch.load(report.saved, weights_only=True)["calls"]
    assert [str(call["args"][0]["x"][0, 0].item()) for call in calls] == ["12.0", "nan", "14.0"]
    assert calls[0]["kwargs"] == {"cache": None} and "of type object" in report.replay


def test_the_replay_keeps_two_models_of_one_class_apart(tmp_path):
    student, teacher = nn.Linear(8, 4), nn.Linear(8, 4)
    optimizer = torch.optim.SGD(student.parameters())
    with ampteach.watch(level="light", save_to=tmp_path) as watcher:
        for i in range(4):
            x = torch.randn(4, 8)
            if i == 2:
                before = student.weight.detach().clone()
            with torch.autocast("cpu", torch.float16):
                out = student(x * (1e6 if i == 2 else 1))
                with torch.no_grad():
                    target = teacher(x)
                F.mse_loss(out, target).backward()
            optimizer.step()
    for given in (student, teacher):
        own = given.weight.detach().clone()
        exec(
            watcher.report().replay, names := {"torch": torch, "ampteach": ampteach, "model": given}
        )
        assert torch.equal(names["model"].weight, before) and kinds(names["watcher"].report())
        assert torch.allclose(given.weight, own, 0, 0, equal_nan=True)


def test_an_input_that_loses_its_class_is_named(tmp_path):
    model = nn.Sequential(loops.Apply(lambda batch: batch.x), nn.Linear(1, 1))
    with ampteach.watch(save_to=tmp_path) as watcher, torch.no_grad():
        model(namedtuple("Batch", "x")(torch.tensor([math.nan])))
    assert "make a Batch" in watcher.report().replay


def test_a_full_disk_leaves_no_half_of_a_step(tmp_path, monkeypatch):
    def save(content, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", save)
    with ampteach.watch(save_to=tmp_path) as watcher, torch.no_grad():
        nn.Linear(1, 1)(torch.tensor([math.nan]))
    assert list(tmp_path.iterdir()) == [] and "could not be saved" in str(watcher.report())


def test_layers_that_are_called_one_by_one_are_each_read_once(monkeypatch):
    def tensors_read(count):
        read.clear()
        layers = [nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) for _ in range(count)]
        with ampteach.watch(level="light"):
            x = torch.randn(4, 2)
            for layer in layers:
                x = layer(x)
        return sum(read)

    read, norms = [], Meter.norms
    monkeypatch.setattr(Meter, "norms", lambda m, items: read.append(len(items)) or norms(m, items))
    assert tensors_read(100) == 10 * tensors_read(10)


def test_bad_options(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(ValueError, match="file is not a folder"):
        ampteach.watch(save_to=tmp_path / "file" / "below")
    with pytest.raises(ValueError, match="path of a folder"):
        ampteach.watch(save_to=True)
    with pytest.raises(ValueError, match="must be a function"):
        ampteach.watch(on_finding="print")


@pytest.mark.parametrize("work", ["training", "inference"])
@pytest.mark.slow
def test_memory_is_flat_at_ten_times_the_steps(work, level, lateness, tmp_path):
    def size():
        gc.collect()
        return len(gc.get_objects())

    def infer(i):
        with torch.no_grad():
            F.softmax(model(torch.randn(4, 8)), -1)

    model, _, train = loops.amp(loops.mlp(), init_scale=16.0)
    # Without updates, it takes longer to fill the store of recent calls.
    step, steps = (train, 20) if work == "training" else (infer, 150)
    with ampteach.watch(level=level, save_to=tmp_path) as watcher:
        for i in range(steps):
            step(i)
        before = size()
        for i in range(steps, 10 * steps):
            step(i)
        assert size() < before + 50
    assert kinds(complete(watcher)) == []
