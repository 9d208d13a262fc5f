import io
import math
import sys

import matplotlib as mpl
import numpy as np
import pytest
import torch
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from PIL import Image
from support.charts import collisions

from ampteach import cases
from ampteach.teaching.display import style
from ampteach.teaching.display.curves import draw_panel, plot_runs
from ampteach.teaching.display.tables import Table
from ampteach.teaching.notebook import lesson
from ampteach.teaching.widgets.live_chart import plot_change
from ampteach.training.record import Run


def run_of(losses, label="run"):
    run = Run(torch.nn.Identity(), label=label)
    for loss in losses:
        run.record(torch.tensor(loss))
    return run


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "losses",
    [[math.nan] * 5, [math.inf], [0.0, 0.0], [1.0], [3.0, -1e30, -math.inf], [1e-40, 1e38]],
)
def test_any_losses_give_a_figure(losses):
    assert plot_runs([run_of(losses)], "title").png.startswith(b"\x89PNG")


@pytest.mark.parametrize("name", cases.NAMES)
@pytest.mark.parametrize(
    "values",
    [
        (3, -1e4),
        (-2e7, -9e7),
        (1e38, -1e38),
        (1e-45, 1e38),
        (1e-4, 3e-4),
        (1.1e-5, 2e-5),
        (1e7, 3e7),
        (2e4, 9e4),
    ],
)
def test_no_text_of_a_widgets_figure_collides_with_another(name, values):
    panels, run = cases.find(name).panels, run_of([1.0, 1.0, math.nan])
    run.settings = {"steps": 3}
    for key in panels:
        run.history[key] = [*(map(abs, values) if key == "scale" else values), math.nan]
    plot_change(run, run, "A verdict that needs two lines. " * 5, panels)
    assert collisions(panels) == []


@pytest.mark.parametrize("steps_before_nan", [1, 10, 40])
def test_a_failing_run_shows_beneath_runs_that_are_the_same_until_it_fails(steps_before_nan):
    losses = [0.9**step for step in range(40)]
    failing = losses[:steps_before_nan] + [math.nan] * (40 - steps_before_nan)
    runs = [run_of(failing), run_of(failing), run_of(losses)]
    for run, variant in zip(runs, ("broken", "low_lr", "fixed"), strict=True):
        run.variant = variant
    pixels = np.asarray(Image.open(io.BytesIO(plot_runs(runs, "title", ["loss"]).png)))[..., :3]
    # Left of the first mark for NaN, and above the legend.
    panel = pixels[: int(0.8 * len(pixels)), : 110 if steps_before_nan == 1 else 250] / 255
    for run in runs:
        in_its_colour = np.abs(panel - to_rgb(style.colour(run.variant))).max(-1) < 0.02
        assert in_its_colour.sum() >= 5, run.variant


@pytest.mark.parametrize("losses", [[-110.0, -270.0], [-2e7, -9e7], [-0.3, 0.5]])
def test_the_ticks_of_a_negative_loss_are_short_and_true(losses):
    axes = Figure().subplots()
    draw_panel(axes, "loss", [(run_of(losses), {})], math.inf)
    labels = [float(label.get_text().replace("−", "-")) for label in axes.get_yticklabels()]
    assert len(set(labels)) == 4 and labels == [float(f"{value:.2g}") for value in labels]
    assert labels == pytest.approx(2 * np.sinh(axes.get_yticks() * math.log(10)))


def test_labels_stay_text():
    label = '<script>"$\\frac$'
    assert "<script>" not in plot_runs([run_of([1.0], label)], label)._repr_html_()
    assert "<script>" not in Table([label], [[label]])._repr_html_()


def test_matplotlib_settings_are_left_alone():
    with mpl.rc_context({"font.size": 30}):
        plot_runs([run_of([1.0])], "title")
        assert mpl.rcParams["font.size"] == 30


def test_nothing_to_draw():
    with pytest.raises(ValueError, match="no step"):
        plot_runs([run_of([])], "title")
    with pytest.raises(ValueError, match='did you mean "loss"'):
        plot_runs([run_of([1.0])], "title", ["los"])


def test_a_gpu_without_bf16_skips_that_control(monkeypatch, capsys):
    monkeypatch.setattr("ampteach.precision.device.has_bf16", lambda device: False)
    runs = lesson.controls("init_scale", "bf16", "fp32", device=torch.device("cpu"))
    assert list(runs) == ["fp32"]
    assert "Skipping the bf16 control" in capsys.readouterr().out


def test_an_exact_zero_is_drawn_below_the_curve_and_a_nan_above():
    axes = Figure().subplots()
    draw_panel(axes, "loss", [(run_of([1.0, 0.0, math.nan, 0.1]), {})], math.inf)
    heights = {line.get_marker(): line.get_ydata()[0] for line in axes.lines}
    low, high = axes.get_ylim()
    assert 0 < heights["o"] < (math.log10(0.1) - low) / (high - low) and heights["x"] > 1


def test_the_set_up_check_really_starts_the_ranks(monkeypatch):
    monkeypatch.setattr(sys, "executable", "no such python")
    rows = {row[0]: row[1] for row in lesson.check_set_up(torch.device("cpu")).rows}
    assert (rows["lesson 06"], rows["fp16 autocast"]) == ("PROBLEM", "ok")
