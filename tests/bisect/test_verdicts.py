import itertools
import json
import logging
import math
import random
import time

import pytest
import torch
from support import bisecting
from support.bisecting import CURABLE, NOT_PRECISION, SCALER

import ampteach
from ampteach.diagnose.bisect.running.trial import Outcome
from ampteach.diagnose.bisect.symptoms import Metric


@pytest.fixture(autouse=True)
def _emulated(monkeypatch, tmp_path_factory):
    monkeypatch.chdir(tmp_path_factory.mktemp("work"))
    with ampteach.emulate_cuda():
        yield


def bisect(run, **options):
    return ampteach.bisect(run, progress=False, **options)


@pytest.mark.parametrize("name", CURABLE)
def test_the_marked_lines_are_found_within_the_budget(name):
    result = bisect(CURABLE[name])
    assert result.verdict == "precision" and result.controls["fp32"] and result.patch
    assert len(result.lines) == (2 if name == "two_lines" else 1)
    assert all(line.source.splitlines()[0].endswith("# here") for line in result.lines)
    assert all(line.file == bisecting.__file__ for line in result.lines)
    assert name == "two_lines" or result.runs <= 10 + 2 * math.log2(result.candidates)


@pytest.mark.parametrize(
    ("name", "added", "least_share"),
    [
        ("a_result_that_meets_a_16_bit_layer", "head(normalised.to(torch.float16))", 1),
        ("a_result_that_fits_16_bits", "return result.to(torch.float16)", 1),
        ("a_decorator_with_a_stale_cache", "BF16, cache_enabled=False)", 1),
        ("in_a_generator", "yield value", 1),
        ("in_the_head_of_a_loop", "for square in value:", 1),
        ("bf16_for_numpy", "scores.detach().float().numpy()", 1),
        ("a_loss_beside_its_model", "output = model(x)", 1),
        ("one_layer_of_a_sequential", 'fixes.fp32_island(model.get_submodule("4"))', 0.8),
        ("a_buffer_that_a_cast_rounds", '.to("cpu"), BF16, keep=["rates"])', 0.5),
        ("weights_that_need_fp32", "with fixes.in_fp32():", 1),
        ("a_stale_weight_cache", 'torch.autocast("cpu", BF16, cache_enabled=False)', 1),
    ],
)
def test_the_patch_leaves_the_rest_in_16_bits(name, added, least_share):
    result = bisect(CURABLE[name])
    assert any(added in line for line in result.patch.splitlines() if line.startswith("+"))
    assert result.share_in_16_bits >= least_share


def test_watch_gives_the_mechanism_and_the_lesson():
    result = bisect(bisecting.only_in_backward)
    assert (result.finding.kind, result.finding.phase) == ("overflow", "backward")
    assert result.lesson == result.finding.lesson
    assert result.finding.cause in " ".join(repr(result).split())


@pytest.mark.parametrize("name", SCALER)
def test_a_misused_scaler_gets_no_patch(name):
    result = bisect(SCALER[name])
    assert (result.verdict, result.lines, result.patch) == ("scaler", [], None)
    assert result.controls["no scaler"]
    assert result.summary.startswith(f"watch finds {result.finding.kind}")
    assert ("must give the same gradient" in result.summary) == (name != "a_plain_step_as_well")


@pytest.mark.parametrize("name", NOT_PRECISION)
def test_it_fails_in_fp32_too(name):
    result = bisect(NOT_PRECISION[name])
    assert (result.verdict, result.lines, result.patch) == ("not_precision", [], None)
    assert not any(result.controls.values())


@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16, "scale": None}])
def test_a_healthy_loop_is_compared_with_fp32(options):
    result = bisect(lambda: bisecting.healthy(**options))
    assert (result.verdict, result.patch) == ("passes", None)
    assert "in 4 fp32 runs" in result.summary


def test_a_returned_mask_is_no_verdict():
    assert bisect(lambda: (torch.ones(2), torch.tensor([True, False]))).verdict == "passes"


def test_a_short_run_is_too_short_to_tell():
    result = bisect(lambda: bisecting.healthy(steps=4))
    assert result.verdict == "passes" and "too few" in result.summary


def test_without_a_check_the_symptom_is_a_finding_of_watch():
    def run():
        model = bisecting.mlp()
        bisecting.train(model, lambda x: (model(x) * 1e6).float().abs().mean(), steps=3)

    result = bisect(run)
    assert result.verdict == "precision" and result.symptom.startswith("watch finds overflow")


def test_without_any_symptom_a_worse_loss_is_searched():
    def run():
        weight = torch.zeros(1, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.3)
        offsets = torch.arange(4.0)
        for _ in range(20):
            stamps = (1000 + offsets).bfloat16()  # here
            loss = (weight * (stamps.float() - 1000) / 3 - offsets / 3).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    result = bisect(run)
    assert result.verdict == "precision" and "final loss" in result.symptom
    assert result.lines[0].source.endswith("# here")


@pytest.mark.parametrize("pattern", [r"total: (\S+)", "total", r"total: [\d.]+"])
def test_a_printed_metric(pattern):
    def run():
        total = torch.zeros((), dtype=torch.bfloat16)  # here
        for step in range(300):
            total += 1
            print(f"step {step} total: {total:.1f} of 300")

    result = bisect(run, metric=pattern, above=299)
    assert result.lines[0].source.endswith("# here")
    assert "256" in result.symptom and "300" in result.details["fp32"]


@pytest.mark.parametrize(
    ("pattern", "printed", "value"),
    [
        ("Acc@1", "Acc@1 69.758 Acc@5 89.1", 69.758),
        ("loss", "loss: \x1b[1m0.25\x1b[0m", 0.25),
        ("ppl", "ppl=12,345.6, step 3", 12345.6),
        ("loss", "loss 0.5\nloss 0.25\nbest loss to ckpt_100.pt", 0.25),
        ("loss", "{'loss': '2.5e-05', 'epoch': 1}", 2.5e-5),
        ("loss", "loss tensor(-3.5, grad_fn=<Mean>)", -3.5),
        (r"loss ([\d.]+)", "loss 1.5e-3", 1.5e-3),
        (r"step \d+ loss [\d.]+", "step 12 loss 0.75 lr 3", 0.75),
        (r"loss=\S+", "loss=0.25 lr=3", 0.25),
        ("loss", '{"loss": 0.25}\n{"loss": null}', math.nan),
        ("loss", "loss=1.0\rloss=inf]", math.inf),
    ],
)
def test_numbers_as_programs_print_them(pattern, printed, value):
    outcome = Outcome(None, output=printed)
    assert Metric(pattern, below=0, above=None).detail(outcome) == f"the metric is {value:.4g}"


def test_a_logged_metric_is_read_and_the_logger_works_afterwards(capsys):
    logger = logging.Logger("training")
    logging.root.manager.loggerDict[logger.name] = logger

    def run():
        if not logger.handlers:
            logger.addHandler(logging.StreamHandler())
        logger.warning("error %s", torch.tensor(257.0).bfloat16().item() - 257)

    assert bisect(run, metric="error", above=-0.5).patch
    assert capsys.readouterr().err == ""
    logger.warning("still here")
    assert capsys.readouterr().err == "still here\n"
    del logging.root.manager.loggerDict[logger.name]


def test_a_metric_that_is_never_printed_is_an_error():
    with pytest.raises(ValueError, match="prints no number for accuracy"):
        bisect(bisecting.healthy, metric="accuracy", above=0.5)


@pytest.mark.parametrize("seed", range(12))
def test_a_failure_that_comes_and_goes_gets_no_line(seed):
    coin = random.Random(seed)  # its state goes on from run to run

    def run():
        x = torch.ones(4).half()
        y = x * 2
        return (y + 1).sum() > 0 and coin.random() < 0.5

    result = bisect(run)
    assert result.verdict in ("unclear", "passes") and (result.lines, result.patch) == ([], None)


def test_a_failure_that_stops_by_itself_is_unclear():
    calls = itertools.count()
    result = bisect(lambda: (torch.ones(2).half() * 2).sum() > 0 and next(calls) >= 2)
    assert result.verdict == "unclear" and "comes and goes" in result.summary


def test_a_program_that_cannot_run_in_fp32_is_not_called_a_fault_of_its_own():
    def run():
        x = torch.full((4,), 300.0).half()
        assert x.dtype == torch.float16
        square = x * x  # here
        assert square.isfinite().all()

    result = bisect(run)
    assert not result.controls["fp32"]
    assert result.verdict == "precision" and result.lines[0].source.endswith("# here")


def test_a_tensor_that_fp32_cannot_reach_is_unclear():
    total = torch.zeros((), dtype=torch.bfloat16)

    def run():
        total.fill_(256)
        return total.add_(1).item() == 257

    assert bisect(run).verdict == "unclear"


def test_values_that_were_rounded_before_the_run_are_unclear():
    positions = torch.arange(300).bfloat16()
    result = bisect(lambda: positions.diff() == 1)
    assert result.verdict == "unclear" and "test_verdicts.py, line" in result.summary


def test_a_crash_beside_16_bit_data_is_not_precision():
    features = torch.ones(3).half()
    assert bisect(lambda: (features.float() @ torch.ones(3, 3))[3]).verdict == "not_precision"


def test_a_typo_that_only_16_bits_reach_gets_no_patch():
    def run():
        x = torch.ones(3).half()
        return x if x.dtype == torch.float32 else x.flaot()

    result = bisect(run)
    assert result.patch is None and "not a numerical error" in result.summary


def test_allowing_the_working_folder_does_not_open_its_linked_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("best.pt", "mapped.bin"):
        (tmp_path / name).write_bytes(large := bytes(2_000_000))

    def run():
        torch.save({}, "best.pt")
        torch.from_file("mapped.bin", shared=True, size=4).fill_(1)
        torch.UntypedStorage.from_file("mapped.bin", True, 4).fill_(1)
        (tmp_path / "log.txt").write_text("ran")

    assert f"allow_write=['{tmp_path}/log.txt']" in bisect(run).summary
    assert bisect(run, allow_write=[tmp_path]).verdict == "passes"
    assert (tmp_path / "best.pt").read_bytes() == (tmp_path / "mapped.bin").read_bytes() == large


def test_a_cuda_error_ends_the_runs_in_this_process():
    def run():
        torch.ones(1).half()
        raise RuntimeError("CUDA error: device-side assert triggered")

    result = bisect(run)
    assert (result.verdict, result.runs) == ("unclear", 1) and "own process" in result.summary


def test_running_out_of_memory_in_fp32_is_not_the_same_failure():
    def run():
        x = torch.full((4,), 300.0).half()
        if x.element_size() > 2:
            raise torch.OutOfMemoryError
        square = x * x  # here
        assert square.isfinite().all()

    assert bisect(run).lines[0].source.endswith("# here")


def test_another_check_that_fails_in_fp32_is_told_apart():
    def run():
        assert torch.tensor(1e5).half().isfinite()
        raise ValueError("the accuracy is too low")

    assert "at another check" in bisect(run).summary


def test_a_cast_that_a_library_passes_on_is_taken_apart():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 16}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)

    def run():
        model, position = transformers.LlamaModel(config), torch.tensor([[4000]])
        exact = model.rotary_emb(torch.zeros(1), position)[0]
        model = model.to(torch.bfloat16)
        model(torch.tensor([[1]]), position_ids=position)
        return (model.rotary_emb(torch.zeros(1), position)[0] - exact).abs().max() < 0.02

    result = bisect(run)
    assert result.lines[0].modules == ["rotary_emb.inv_freq"] and result.share_in_16_bits > 0.99


def test_an_interrupt_gives_what_is_known():
    calls = itertools.count(1)

    def run():
        if next(calls) == 6:
            raise KeyboardInterrupt
        return bisecting.index_from_digits()

    result = bisect(run)
    assert (result.verdict, result.runs, result.patch) == ("precision", 6, None)
    assert result.controls["fp32"] and "interrupted" in result.summary


def test_an_interrupt_does_not_call_a_change_of_the_cache_fp32():
    calls, runs = itertools.count(1), bisect(bisecting.a_stale_weight_cache).runs

    def run():
        if next(calls) == runs:
            raise KeyboardInterrupt
        return bisecting.a_stale_weight_cache()

    assert "places that passed without the weight cache are" in bisect(run).notes[-1]


def test_the_time_limit_ends_a_run():
    result = bisect(lambda: time.sleep(60), time_limit=0.3)
    assert result.verdict == "unclear" and "time limit" in result.summary


def test_a_hang_can_be_the_symptom():
    def run():
        clock = torch.tensor(250.0, dtype=torch.bfloat16)  # here
        while clock < 260:
            clock += 1

    assert bisect(run, run_limit=1).lines[0].source.endswith("# here")


def test_everything_is_as_before_afterwards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "last.pt").write_text("mine")

    def run():
        torch.save(torch.ones(1), "last.pt")
        return bisecting.two_lines()

    state, code, enter = (
        torch.get_rng_state(),
        bisecting.two_lines.__code__,
        torch.autocast.__enter__,
    )
    assert bisect(run).patch
    assert torch.equal(torch.get_rng_state(), state) and bisecting.two_lines.__code__ is code
    assert torch.autocast.__enter__ is enter and not bisecting.two_lines()
    assert [(f.name, f.read_text()) for f in tmp_path.iterdir()] == [("last.pt", "mine")]


def test_a_write_outside_stops_it(tmp_path):
    result = bisect(lambda: (tmp_path / "log.txt").write_text("new"))
    assert result.verdict == "unclear" and "allow_write" in result.summary
    assert list(tmp_path.iterdir()) == []


def test_text_from_the_program_stays_text():
    def run():
        torch.ones(1).half()
        raise ValueError("<script>")

    result = bisect(run)
    assert "<script>" not in result._repr_html_() and "&lt;script&gt;" in result._repr_html_()
    saved = json.loads(result.to_json())
    assert {"verdict", "controls", "lines", "patch", "runs"} <= saved.keys()


@pytest.mark.parametrize(
    ("run", "options", "message"),
    [
        ("train.py", {}, "use the command"),
        (None, {}, "got NoneType"),
        (lambda model: None, {}, "wrap it in a lambda"),
        (lambda: (yield), {}, "runs nothing"),
        (lambda: (False, 1.0), {}, "return one bool"),
        (lambda: (torch.tensor(2.0) < 1, 2.0), {}, "return one bool"),
        (lambda: [torch.tensor(2.0).numpy() < 1], {}, "return one bool"),
        (bool, {"metric": "loss"}, "one limit"),
        (bool, {"below": 1}, "needs a metric"),
        (bool, {"metric": "(", "below": 1}, "not a regular expression"),
        (bool, {"time_limit": 0}, "above 0"),
    ],
)
def test_bad_arguments(run, options, message):
    with pytest.raises(ValueError, match=message):
        bisect(lambda: None, **options) if options else bisect(run)
