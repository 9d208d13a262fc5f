import pytest
import torch

from ampteach.teaching.figures.costs import plot_costs
from ampteach.training.measurements.costs import Cost, Costs, measure_costs


def test_16_bits_keep_about_half_the_bytes_and_a_cpu_claims_no_peak():
    costs = measure_costs("small", torch.device("cpu"))
    fp32, fp16, bf16 = costs.by_precision.values()
    assert 0.45 < fp16.kept / fp32.kept < 0.6 and bf16.kept == fp16.kept
    assert fp32.peak is None and "CPU, emulated" in plot_costs(costs).alt


def test_the_figure_for_a_gpu_without_bf16():
    costs = Costs("a model", {"fp32": Cost(0.2, 8, 20), "fp16": Cost(0.1, 4, 12)})
    assert "0.5 times as long" in (alt := plot_costs(costs).alt) and "peak GPU memory" in alt
    assert "TF32 off" in alt


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_fp16_saves_memory_on_a_resnet_50(device):
    costs = measure_costs("full", torch.device(device)).by_precision
    assert costs["fp16"].kept < 0.8 * costs["fp32"].kept
    if device == "cuda":
        assert costs["fp16"].peak < 0.8 * costs["fp32"].peak
