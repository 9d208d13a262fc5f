"""What lesson 04 uses."""

from ampteach.cases.small.bn_nan import batches_with_outlier, new_model, running_variances
from ampteach.teaching.display.curves import plot_runs
from ampteach.teaching.display.tables import Table, run_table
from ampteach.teaching.exercises.checker import check
from ampteach.teaching.figures.batchnorm import plot_statistics
from ampteach.teaching.figures.images import show_batch, show_predictions
from ampteach.teaching.notebook.lesson import controls, start
from ampteach.teaching.notebook.recorded import recorded
from ampteach.teaching.notebook.statements import expect, title
from ampteach.training.record import Run, all_finite
from ampteach.training.tasks.data import fashion_batches
from ampteach.training.tasks.evaluate import evaluate

__all__ = [
    "Run",
    "Table",
    "all_finite",
    "batches_with_outlier",
    "check",
    "controls",
    "evaluate",
    "expect",
    "fashion_batches",
    "new_model",
    "plot_runs",
    "plot_statistics",
    "recorded",
    "run_table",
    "running_variances",
    "show_batch",
    "show_predictions",
    "start",
    "title",
]
