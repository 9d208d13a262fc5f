import pytest
import torch
import torchvision
from support import faults, loops
from support.watching import pretend_gpu, watched

import ampteach


@pytest.mark.parametrize("name", [name for name, loop in faults.FAULTY.items() if loop.phase])
@pytest.mark.slow
def test_the_common_faults_without_the_emulation(name):
    loop = faults.FAULTY[name]
    report = watched(loop.build(False), loop.steps)
    found = [(f.kind, f.phase, f.module, f.file, f.line) for f in report.findings[:1]]
    assert found == [(loop.kind, loop.phase, loop.module, faults.common.__file__, loop.lines[0])]
    report = watched(loop.build(True), 30)
    assert not report.findings and report.applied, report


@pytest.mark.parametrize("level", ["full", "light"])
@pytest.mark.parametrize("name", [name for name in faults.HEALTHY if hasattr(faults.common, name)])
@pytest.mark.slow
def test_their_healthy_neighbours_without_the_emulation(name, level):
    report = watched(faults.HEALTHY[name].build(), 30, level=level)
    assert not report.findings and report.applied, report
    assert set(report.state.values()) == {"usable"}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("gram_matrix", "overflow"),  # it recurs, so the closer look finds it
        ("distance_to_itself", "singularity"),
        ("every_label_ignored", "untraced"),
        ("clipping_the_norm", "clipped_before_unscale"),
        ("finite_outlier", "poisoned_buffer"),
        ("bf16_weights", "swallowed_update"),
        ("learning_rate_too_high", "divergence"),
    ],
)
def test_the_light_level(name, kind):
    assert watched(faults.FAULTY[name].build(False), 40, level="light").findings[0].kind == kind


@pytest.mark.parametrize(
    ("case", "kind", "module"),
    [
        ("underflow", "gradient_underflow", ""),
        ("frozen_bn", "divergence", None),
        ("init_scale", "scaler_rebuilt", None),
        ("bn_nan", "overflow", "block1.conv"),
        ("multi_loss", "divergence", None),
        ("lbfgs", "optimizer_nan", None),
    ],
)
@pytest.mark.slow
def test_the_courses_own_cases(case, kind, module):
    with ampteach.watch() as watcher:
        ampteach.run(case, "broken", device="cpu")
    first = watcher.report().findings[0]
    assert (first.kind, first.module) == (kind, module)
    with ampteach.watch() as watcher:
        ampteach.run(case, "fixed", device="cpu")
    # The guard saves the statistics, but the bad image still costs its update.
    assert [f.kind for f in watcher.report().findings] == ["overflow"] * (case == "bn_nan")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small", "swin_t"])
@pytest.mark.slow
def test_healthy_torchvision(name, dtype):
    def loss(model, i):
        logits = model(torch.randn(4, 3, 32, 32))
        return torch.nn.functional.cross_entropy(logits, torch.randint(10, (4,)))

    with ampteach.emulate_cuda():
        built = loops.amp(
            torchvision.models.get_model(name, num_classes=10), loss, dtype, init_scale=1024.0
        )
        report = watched(built, 6)
    assert not report.findings and report.applied, report


def test_a_cached_copy_from_no_grad_is_reported_only_where_torch_reuses_it():
    model = loops.mlp()
    with ampteach.watch(model) as watcher, torch.autocast("cpu"):
        with torch.no_grad():
            model(torch.ones(2, 8))
        reused = not model(torch.ones(2, 8)).requires_grad
    assert [f.kind for f in watcher.report().findings] == ["stale_weight_cache"] * reused


@pytest.mark.parametrize("device", ["queued", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_on_a_gpu(device, monkeypatch):
    if device == "queued":
        pretend_gpu(monkeypatch)
        device = "cpu"
    model = loops.mlp().to(device)
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler(device, 256.0)  # low enough that only the root can overflow
    with ampteach.watch(model, optimizer) as watcher:
        with torch.autocast(device, torch.float16):
            loss = (0 * model(torch.randn(4, 8, device=device))).sqrt().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
    first = watcher.report().findings[0]
    assert (first.kind, first.file) == ("singularity", __file__) and ".sqrt()" in first.source
