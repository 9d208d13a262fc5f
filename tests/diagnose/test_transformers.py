"""A Hugging Face model, with random weights so that no download is needed."""

import pytest
import torch
from support import loops

import ampteach

transformers = pytest.importorskip("transformers")


def report_of(dtype, attention, boost=1):
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=32, n_layer=2, n_head=2, attn_implementation=attention
    )
    model = transformers.GPT2LMHeadModel(config).train()
    model.transformer.h[1].attn.c_attn.weight.data *= boost

    def loss(model, i):
        tokens, mask = torch.randint(50, (4, 16)), torch.arange(16) >= torch.arange(4)[:, None]
        return model(tokens, attention_mask=mask, labels=tokens.masked_fill(~mask, -100)).loss

    _, optimizer, step = loops.amp(model, loss, dtype, init_scale=2.0**20)
    with ampteach.emulate_cuda(), ampteach.watch(model, optimizer) as watcher:
        for i in range(12):
            step(i)
    return watcher.report()


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_healthy_with_left_padding(dtype, attention):
    report = report_of(dtype, attention)
    assert not report.findings and report.applied, report


def test_a_fault_inside_the_library_names_both_lines():
    first = report_of(torch.float16, "eager", boost=3000).findings[0]
    assert (first.kind, first.module, first.file) == ("overflow", "transformer.h.1.attn", __file__)
    assert "modeling_gpt2.py" in first.library
