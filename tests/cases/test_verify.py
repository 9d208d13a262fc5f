import dataclasses
import json
import math

import pytest
import torch

from ampteach import cases
from ampteach.cases.declaration import Claim
from ampteach.cases.verification import evidence
from ampteach.cases.verification.verify import verify

CPU = torch.device("cpu")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", cases.NAMES)
@pytest.mark.slow
def test_every_claim_holds(name, device):
    results = verify(cases.find(name), [0], torch.device(device))
    assert [str(result) for result in results if result.status == "fail"] == []


def results_of(*measures, seeds=1, **more):
    claims = tuple(Claim("name", "text", "figure", measure, **more) for measure in measures)
    case = dataclasses.replace(cases.find("init_scale"), claims=claims)
    return list(verify(case, range(seeds), CPU))


@pytest.mark.parametrize(
    ("seeds", "misses", "usually", "status"),
    [
        (10, 1, False, "pass"),
        (10, 2, False, "fail"),
        (5, 1, False, "fail"),
        (10, 4, True, "pass"),
        (10, 5, True, "fail"),
    ],
)
def test_how_many_seeds_must_hold(seeds, misses, usually, status):
    (result,) = results_of(lambda runs: runs.seed, seeds=seeds, low=misses, usually=usually)
    assert result.status == status


def test_nan_none_and_errors_fail_and_still_make_valid_json(tmp_path):
    results = results_of(lambda r: math.nan, lambda r: None, lambda r: 1 / 0, lambda r: 1)
    evidence.write(tmp_path / "r.json", evidence.record(results, [0], CPU))
    claims = json.loads((tmp_path / "r.json").read_text())["claims"]
    assert [claim["status"] for claim in claims] == ["fail", "fail", "fail", "pass"]
    assert [claim["figures"] for claim in claims] == [["nan"], [None], [], [1]]
    assert "ZeroDivisionError" in claims[2]["note"]


def test_claims_about_other_weights_skip_and_say_so():
    kinds = ("any", "random", "pre-trained")
    claims = tuple(Claim("name", "text", "figure", lambda r: 1, weights=kind) for kind in kinds)
    case = dataclasses.replace(cases.find("frozen_bn", "full"), claims=claims)
    without, given = (list(verify(case, [0], CPU, {"weights": w})) for w in (None, "my.pt"))
    assert [result.status for result in without] == ["pass", "pass", "skip"]
    assert [result.status for result in given] == ["pass", "skip", "pass"]
    assert "not pre-trained" in str(without[0]) and "--weights" in str(without[2])


def test_a_device_without_bf16_skips_and_says_so(monkeypatch):
    monkeypatch.setattr("ampteach.precision.device.has_bf16", lambda device: False)
    (result,) = results_of(lambda runs: runs("bf16").skips)
    assert result.status == "skip" and "has no bf16" in str(result)
