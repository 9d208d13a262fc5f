import torch

from ampteach.precision.inspection import rules_side_by_side


def test_a_cpu_only_build_shows_the_same_rules_and_says_how(monkeypatch):
    _, rows = rules_side_by_side()
    assert ("softmax", "fp32", "as its input") in rows
    assert not torch.is_autocast_enabled("cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert rules_side_by_side() == (["operator", "CUDA (emulated)", "stock CPU"], rows)
