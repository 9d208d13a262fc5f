"""What lesson 03 uses."""

from ampteach.cases.small.init_scale import (
    PerceptualLoss,
    first_gradients,
    first_overflow,
    held_out_loss,
    new_generator,
)
from ampteach.teaching.display.curves import plot_runs
from ampteach.teaching.display.magnitudes import plot_histograms, plot_largest_gradients
from ampteach.teaching.display.tables import Table, run_table
from ampteach.teaching.exercises.checker import check
from ampteach.teaching.figures.images import show_upscaled
from ampteach.teaching.notebook.lesson import controls, start
from ampteach.teaching.notebook.recorded import recorded
from ampteach.teaching.notebook.statements import expect, title
from ampteach.training.record import Run
from ampteach.training.tasks.data import photo_batches

__all__ = [
    "PerceptualLoss",
    "Run",
    "Table",
    "check",
    "controls",
    "expect",
    "first_gradients",
    "first_overflow",
    "held_out_loss",
    "new_generator",
    "photo_batches",
    "plot_histograms",
    "plot_largest_gradients",
    "plot_runs",
    "recorded",
    "run_table",
    "show_upscaled",
    "start",
    "title",
]
