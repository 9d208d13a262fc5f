"""compare on real pretrained models. They are skipped where Hugging Face cannot be reached."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ampteach
from ampteach import bundled

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

PROMPTS = [
    "translate English to German: The house is wonderful.",
    "summarize: Heavy rain closed the main road on Monday, and the town's schools stayed shut.",
]
ANSWERS = ["Das Haus ist wunderbar.", "Rain closed the road."]


@pytest.fixture(autouse=True)
def _as_on_cuda():
    with ampteach.emulate_cuda():
        yield


def load(kind, name, **options):
    try:
        return kind.from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"{name} could not be loaded: {error}")


def t5(name, dtype=torch.float32):
    tokenizer = load(transformers.AutoTokenizer, name)
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    labels = tokenizer(ANSWERS, padding=True, return_tensors="pt").input_ids
    model = load(transformers.AutoModelForSeq2SeqLM, name, dtype=dtype).eval()
    return model, lambda model: model(**inputs, labels=labels).logits


def gpt(name):
    inputs = load(transformers.AutoTokenizer, name)(" ".join(PROMPTS), return_tensors="pt")
    return load(transformers.AutoModelForCausalLM, name).eval(), lambda model: model(**inputs)


def resnet(name):
    with np.load(bundled.folder("data") / "photos.npz") as photos:
        photo = torch.as_tensor(photos["chelsea"]).permute(2, 0, 1)[None] / 255
    x = (F.interpolate(photo, 224, mode="bilinear") - 0.45) / 0.225
    return load(transformers.AutoModelForImageClassification, name).eval(), lambda model: model(x)


def test_flan_t5_overflows_in_fp16():
    model, run = t5("google/flan-t5-small")
    # Under autocast the residual stream stays in fp32, so only a layer's own product overflows.
    result = ampteach.compare(model, run, torch.float16)
    assert result.error == math.inf and {f.kind for f in result.findings} == {"overflow"}
    assert all(name.endswith("DenseReluDense.wo") for name in result.keep_in_fp32), result
    # With fp16 weights the stream itself overflows, in the third block.
    half = ampteach.compare(model, run, torch.float16, autocast=False)
    first = next(row for row in half.layers if row.error == math.inf)
    assert first.module == "encoder.block.2.layer.1"
    assert first.module in [finding.module for finding in half.findings], half
    with torch.no_grad():
        reference = run(model)
        exec(result.fix, {"ampteach": ampteach, "model": model})
        with torch.autocast("cpu", torch.float16):
            assert (run(model) - reference).norm() < 0.01 * reference.norm()


def test_flan_t5_is_sound_as_transformers_loads_it_and_not_after_half():
    model, run = t5("google/flan-t5-small", torch.float16)
    sound = ampteach.compare(model, run)
    assert sound.error < 0.01 and not sound.findings, sound
    result = ampteach.compare(model.half(), run)  # T5 clamps its overflows, and so stays finite
    assert result.error > sound.error and {f.kind for f in result.findings} == {"overflow"}, result
    assert result.fixed_error < result.error / 2
    exec(result.fix, {"ampteach": ampteach, "model": model})
    assert ampteach.compare(model, run).error == pytest.approx(result.fixed_error, rel=0.01)


def test_a_language_model_with_left_padding_is_clean():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = load(transformers.AutoTokenizer, name, padding_side="left")
    batch = tokenizer(["The old man said", "In the year 2050"], padding=True, return_tensors="pt")
    result = ampteach.compare(load(transformers.AutoModelForCausalLM, name), lambda m: m(**batch))
    assert result.setup == "bf16 weights" and not result.findings, result
    assert len(result.errors) == 61 and result.error < 0.1  # the logits, and 30 keys and values


@pytest.mark.parametrize(
    ("build", "name"),
    [(t5, "google-t5/t5-small"), (gpt, "distilbert/distilgpt2"), (resnet, "microsoft/resnet-50")],
)
def test_a_sound_model_is_clean(build, name):
    model, run = build(name)
    for dtype in (torch.float16, torch.bfloat16):
        result = ampteach.compare(model, run, dtype)
        assert result.error < 0.05 and not result.findings, result
