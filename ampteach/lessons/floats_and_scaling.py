"""What lesson 01 uses."""

from ampteach.cases.probes.scaler_habits import new_classifier
from ampteach.cases.small.underflow import first_gradients, held_out_loss, new_model
from ampteach.precision.inspection import DtypeTrace, count_rules, rules_side_by_side
from ampteach.teaching.display.curves import plot_runs
from ampteach.teaching.display.magnitudes import plot_histograms
from ampteach.teaching.display.tables import Table
from ampteach.teaching.exercises.checker import check
from ampteach.teaching.figures.costs import plot_costs
from ampteach.teaching.notebook.lesson import controls, start
from ampteach.teaching.notebook.recorded import recorded
from ampteach.teaching.notebook.statements import expect, title
from ampteach.teaching.widgets.numbers import number_table, plot_ranges
from ampteach.training.measurements.costs import measure_costs
from ampteach.training.record import Run
from ampteach.training.tasks.data import fashion_batches, tinted_batches
from ampteach.training.tasks.evaluate import evaluate

__all__ = [
    "DtypeTrace",
    "Run",
    "Table",
    "check",
    "controls",
    "count_rules",
    "evaluate",
    "expect",
    "fashion_batches",
    "first_gradients",
    "held_out_loss",
    "measure_costs",
    "new_classifier",
    "new_model",
    "number_table",
    "plot_costs",
    "plot_histograms",
    "plot_ranges",
    "plot_runs",
    "recorded",
    "rules_side_by_side",
    "start",
    "tinted_batches",
    "title",
]
