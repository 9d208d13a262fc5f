import json
import math

import pytest
import torch
from support.state import unchanged

import ampteach
from ampteach import bundled, cases
from ampteach.training.networks.models import batchnorms

# Per case: what makes two steps valid, and the least number of weights that is no toy.
SHORT = {
    "frozen_bn": ({}, 39e6),
    "init_scale": ({}, 6e5),
    "bn_nan": ({"outlier_step": 1}, 11e6),
    "multi_loss": ({}, 57e6),
    "syncbn_ddp": ({"unlabelled": 1}, 21e6),
}


def short_run(name, variant="fixed", device="cpu", **more):
    smallest = cases.find(name, "full").parameter("resolution").low
    settings = {"steps": 2, "resolution": smallest, **SHORT[name][0], **more}
    return ampteach.run(name, variant, device=device, size="full", **settings)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", cases.SIZES["full"])
@pytest.mark.slow
def test_the_threads_model_trains_and_says_that_it_is_random(name, device, capsys):
    state = torch.get_rng_state()
    run = short_run(name, device=device)
    assert run.steps == 2 and math.isfinite(run.history["loss"][0] + run.metrics["eval_loss"])
    assert sum(p.numel() for p in run.model.parameters()) > SHORT[name][1]
    assert cases.find(name, "full").outcome(run).endswith(".")
    messages = capsys.readouterr().err
    assert "random weights, not pre-trained" in messages and "2/2 steps" in messages
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.slow
def test_dropout_is_seeded_and_every_batchnorm_is_frozen():
    first = short_run("frozen_bn", "broken", lr=1e-5)
    torch.manual_seed(99)
    assert unchanged(short_run("frozen_bn", "broken", lr=1e-5).model, first.model.state_dict())
    assert [layer.training for layer in batchnorms(first.model.train())] == [False] * 60


@pytest.mark.parametrize("variant", ["half", "island_guard", "side_statistics", "repaired"])
@pytest.mark.slow
def test_the_remedies_fit_the_full_size_head(variant):
    assert math.isfinite(short_run("bn_nan", variant, outlier=2).metrics["eval_loss"])


@pytest.mark.slow
def test_a_pretrained_vgg16_overflows_at_the_default_scale_and_one_scaler_recovers():
    hub = pytest.importorskip("huggingface_hub")
    try:
        path = hub.hf_hub_download("timm/vgg16.tv_in1k", "model.safetensors")
    except OSError as error:
        pytest.skip(f"VGG16 cannot be downloaded: {error}")
    rebuilt, kept = (
        ampteach.run("init_scale", variant, device="cpu", size="full", weights=path, steps=8)
        for variant in ("broken", "fixed")
    )
    assert rebuilt.skips == 8 and 1 <= kept.skips < 8


@pytest.mark.parametrize("name", cases.SIZES["full"])
def test_the_declaration_is_consistent(name):
    case, cpu, gpu = cases.find(name, "full"), torch.device("cpu"), torch.device("cuda")
    assert len({claim.name for claim in case.claims}) == len(case.claims) > 0
    for variant in case.variants:
        on_cpu, on_gpu = (case.settings(variant, {}, device) for device in (cpu, gpu))
        assert on_cpu["resolution"] < on_gpu["resolution"] and on_gpu["weights"] is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"size": "large"}, 'no size "large"'),
        ({"case": "lbfgs"}, "lbfgs has no full size"),
        ({"size": "small", "weights": "torchvision"}, 'add size="full"'),
        ({"weights": True}, "weights must be None"),
        ({"weights": "no such file"}, "no file no such file"),
        ({"resolution": 10**6}, "resolution must be from"),
        ({"case": "init_scale", "resolution": 50}, "multiple of 4"),
    ],
)
def test_bad_input_gets_one_line(arguments, message):
    with pytest.raises(ValueError) as error:
        ampteach.run(**{"case": "bn_nan", "size": "full"} | arguments)
    assert message in str(error.value) and "\n" not in str(error.value)


@pytest.mark.parametrize("lesson", ["02", "03", "04", "05", "06"])
def test_a_lessons_switch_asks_for_runs_that_exist(lesson, monkeypatch):
    asked, shown = [], []

    def small_instead(case, variant, seed, device, size, **parameters):
        asked.append(cases.find(case, size).settings(variant, parameters, device))
        return ampteach.run(case, variant, seed, device, steps=2, **SHORT[case][0])

    monkeypatch.setattr("ampteach.teaching.notebook.lesson.run", small_instead)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    (path,) = bundled.folder("notebooks").glob(f"{lesson}*.ipynb")
    cells = [c for c in json.loads(path.read_bytes())["cells"] if c["cell_type"] == "code"]
    (switch,) = (cell for cell in cells if "full-size" in cell["metadata"].get("tags", ()))
    source = "".join([*cells[0]["source"], "\n", *switch["source"]])
    exec(source.replace("full_size = False", "full_size = True"), {"display": shown.append})
    assert len(shown[0].rows) == len(asked) >= 2 and "resolution" in asked[0]
