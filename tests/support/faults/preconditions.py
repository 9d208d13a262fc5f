"""Operators that are given what they cannot work with, in any precision."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from support.faults.parts import amp, mlp, regression
from support.faults.registry import faulty, healthy


def _speech(i, text):
    audio = F.one_hot(text, 6).repeat_interleave(3, 1).transpose(0, 1).float()
    return audio + 0.1 * torch.randn_like(audio), torch.full((8,), 12), torch.full((8,), 4)


def _words():
    return torch.rand(8, 5).argsort(1)[:, :4] + 1


@faulty("precondition", "3 frames", "zero_infinity=True", steps=16, step=10)
def clip_shorter_than_its_transcript(fixed):
    """k2-fsa/icefall issue 2042."""

    def loss(model, i):
        audio, frames, letters = _speech(i, text := _words())
        frames[0] = 3 if i >= 10 else 12
        scores = model(audio).float().log_softmax(-1)
        return F.ctc_loss(scores, text, frames, letters, zero_infinity=fixed)  # here

    return amp(mlp(6, 6), loss)


@faulty("precondition", "repeated", "zero_infinity=True", steps=5)
def double_letters_need_a_blank_between(fixed):
    criterion = nn.CTCLoss(zero_infinity=fixed)

    def loss(model, i):
        text = _words()
        text[2] = torch.tensor([1, 1, 2, 2])
        audio, frames, letters = _speech(i, text)
        frames[2] = 5
        scores = model(audio).float().log_softmax(-1)
        return criterion(scores, text.flatten(), frames, letters)  # here

    return amp(mlp(6, 6), loss)


@faulty("precondition", "negative", "log_target=True", steps=5)
def log_probabilities_as_the_target_of_kl_div(fixed):
    """pytorch/pytorch issue 69230."""

    def loss(model, i):
        x = torch.randn(32, 8)
        student, teacher = model(x).float().log_softmax(-1), x[:, :4].log_softmax(-1)
        return F.kl_div(student, teacher, reduction="batchmean", log_target=fixed)  # here

    return amp(mlp(8, 4), loss)


@faulty("precondition", "one value", "correction=0", steps=8, step=3)
def spread_of_a_last_batch_of_one(fixed):
    def loss(model, i):
        advantage = torch.randn(1 if i >= 3 else 32)
        spread = advantage.var(correction=0 if fixed else 1)  # here
        return regression(model) / (1 + spread)

    return amp(mlp(), loss)


@faulty("precondition", "eigenvalues", "torch.diag", steps=5)
def whitening_with_equal_eigenvalues(fixed):
    def loss(model, i):
        h = model(torch.randn(32, 8)).float() * torch.tensor([1.0, 1, 0, 0])  # two dead channels
        with torch.autocast("cpu", enabled=False):
            spread = 1e-2 * torch.diag(torch.arange(4.0)) if fixed else 0
            values, vectors = torch.linalg.eigh(h.T @ h / 32 + spread)  # here
            return (h @ vectors).abs().mean() + (values - 1).square().mean()

    return amp(mlp(8, 4), loss)


@faulty("precondition", "label", "ignore_index", steps=8, step=3)
def label_among_the_masked_classes(fixed):
    def loss(model, i):
        labels = torch.randint(3, (32,))
        labels[0] = 3 if i >= 3 else 0
        logits = model(torch.randn(32, 8)).float().masked_fill(torch.arange(4) == 3, -math.inf)
        return F.cross_entropy(logits, labels, ignore_index=3 if fixed else -100)  # here

    return amp(mlp(8, 4), loss)


@faulty("precondition", "positive definite", "torch.eye", steps=3)
def covariance_of_too_few_examples(fixed):
    """pytorch/pytorch issue 31248."""

    def loss(model, i):
        h = model(torch.randn(2, 8)).float()
        with torch.autocast("cpu", enabled=False):
            root = torch.linalg.cholesky(h.T @ h + (1e-2 * torch.eye(16) if fixed else 0))  # here
        return root.diagonal().square().mean()

    return amp(mlp(8, 16), loss)


@healthy(steps=16)
def short_clips_dropped_by_zero_infinity():
    return clip_shorter_than_its_transcript(fixed=True)


@faulty("precondition", "nothing to draw", "leave each row a choice", steps=6, step=3)
def an_agent_with_no_legal_move(fixed):
    def loss(model, i):
        allowed = torch.ones(32, 4, dtype=torch.bool)
        allowed[7] = i < 3
        allowed[:, 0] |= fixed
        chances = model(torch.randn(32, 8)).softmax(-1)
        moves = torch.multinomial(chances * allowed, 1)  # here
        return -chances.gather(1, moves).log().mean()

    return amp(mlp(8, 4), loss)


@faulty("precondition", "must be above 0", "softplus", steps=3)
def a_raw_output_as_a_standard_deviation(fixed):
    def loss(model, i):
        mean, raw = model(torch.randn(32, 8)).float().unbind(-1)
        spread = F.softplus(raw) if fixed else raw - raw.mean()
        normal = torch.distributions.Normal(mean, spread, validate_args=True)  # here
        return -normal.log_prob(torch.randn(32)).mean()

    return amp(mlp(8, 2), loss)
