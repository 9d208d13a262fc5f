"""What lesson 02 uses."""

from ampteach.cases.small.frozen_bn import block_sizes, gains, pretrained_model, untrained_model
from ampteach.teaching.display.curves import plot_runs
from ampteach.teaching.display.tables import Table, run_table
from ampteach.teaching.exercises.checker import check
from ampteach.teaching.figures.batchnorm import plot_block_sizes, plot_gains, plot_sharpness
from ampteach.teaching.figures.images import show_predictions
from ampteach.teaching.notebook.lesson import controls, start
from ampteach.teaching.notebook.recorded import recorded
from ampteach.teaching.notebook.statements import expect, title
from ampteach.training.measurements.sharpness import sharpness
from ampteach.training.record import Run
from ampteach.training.tasks.data import fashion_batches
from ampteach.training.tasks.evaluate import evaluate

__all__ = [
    "Run",
    "Table",
    "block_sizes",
    "check",
    "controls",
    "evaluate",
    "expect",
    "fashion_batches",
    "gains",
    "plot_block_sizes",
    "plot_gains",
    "plot_runs",
    "plot_sharpness",
    "pretrained_model",
    "recorded",
    "run_table",
    "sharpness",
    "show_predictions",
    "start",
    "title",
    "untrained_model",
]
