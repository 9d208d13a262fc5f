"""What lesson 05 uses."""

from ampteach.cases.small.multi_loss import contrastive_loss, new_model
from ampteach.teaching.display.curves import plot_runs
from ampteach.teaching.display.tables import Table, run_table
from ampteach.teaching.exercises.checker import check
from ampteach.teaching.figures.images import show_predictions
from ampteach.teaching.figures.losses import plot_loss_gradients
from ampteach.teaching.notebook.lesson import controls, start
from ampteach.teaching.notebook.recorded import recorded
from ampteach.teaching.notebook.statements import expect, title
from ampteach.training.record import Run, all_finite
from ampteach.training.tasks.data import fashion_batches

__all__ = [
    "Run",
    "Table",
    "all_finite",
    "check",
    "contrastive_loss",
    "controls",
    "expect",
    "fashion_batches",
    "new_model",
    "plot_loss_gradients",
    "plot_runs",
    "recorded",
    "run_table",
    "show_predictions",
    "start",
    "title",
]
