"""A loop that gives up on a NaN loss is told why, and one that skips its last batch is not."""

import math

import pytest
import torch
from support import loops
from support.loops import loss_of
from support.watching import complete, kinds

import ampteach

pytestmark = pytest.mark.usefixtures("lateness")


def skips(model, bad):
    for now in bad:
        loss = loss_of(model, now)
        if not math.isfinite(loss.item()):
            continue
        yield loss


def breaks(model, bad):
    for now in bad:
        loss = loss_of(model, now)
        if loss.isnan() or loss.isinf():
            print("no way to continue")
            break
        yield loss


def returns(model, bad):
    for now in bad:
        loss = loss_of(model, now)
        if loss.isfinite():
            yield loss
        else:
            return


def skips_without_a_jump(model, bad):
    for now in bad:
        loss = loss_of(model, now)
        if loss.isfinite():
            (0 * loss).backward(retain_graph=True)
            yield loss


def has_patience(model, bad):
    for count, now in enumerate(bad):
        loss = loss_of(model, now)
        if not loss.isfinite():
            if count > 100:
                break
        else:
            yield loss


def filters(model, bad):
    return filter(torch.isfinite, (loss_of(model, now) for now in bad))


def skips_in_a_helper(model, bad):
    def checked(now):
        loss = loss_of(model, now)
        if not loss.isfinite():
            return None
        return loss

    return (loss for loss in map(checked, bad) if loss is not None)


def breaks_an_inner_loop(model, bad):
    for now in [None, bad[-1], *bad]:
        yield from breaks(model, [now])


@pytest.mark.parametrize("validated", [False, True])
@pytest.mark.parametrize(("bad", "kind"), [("output", "overflow"), ("loss", "singularity")])
@pytest.mark.parametrize(
    ("losses", "verdict"),
    [
        (skips, "healthy"),
        (breaks, "finding"),
        (returns, "finding"),
        (skips_without_a_jump, "healthy"),
        (has_patience, "caveat"),
        (filters, "caveat"),
        (skips_in_a_helper, "caveat"),
        (breaks_an_inner_loop, "caveat"),
    ],
)
def test_a_bad_batch_at_the_very_end(losses, verdict, bad, kind, validated):
    model = loops.mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    with ampteach.watch() as watcher:
        for loss in losses(model, [None] * 12 + [bad]):
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            [loss_of(model) for _ in range(3 * validated)]
    report = complete(watcher)
    assert kinds(report) == [kind] * (verdict == "finding")
    assert ("The last batch" in str(report)) == (verdict == "caveat")
    assert [seen.kind for seen in report.observations] == [kind] * (verdict == "caveat")
