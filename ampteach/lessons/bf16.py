"""What lesson 08 uses."""

from ampteach.cases.probes.nan_step import masked_batches
from ampteach.cases.small.pure_bf16 import bytes_per_parameter, flat_weights, pretrained_decoder
from ampteach.cases.small.rope_bf16 import evaluate_halves
from ampteach.teaching.display.curves import plot_runs
from ampteach.teaching.display.tables import Table, run_table
from ampteach.teaching.exercises.checker import check
from ampteach.teaching.figures.rounding import plot_frozen, plot_paths, plot_positions
from ampteach.teaching.notebook.decoder import show_decoder, show_task, start
from ampteach.teaching.notebook.lesson import controls
from ampteach.teaching.notebook.recorded import recorded
from ampteach.teaching.notebook.statements import expect, title
from ampteach.training.networks.decoder import frequencies
from ampteach.training.record import Run
from ampteach.training.tasks.cipher import cipher_batches, evaluate_decoder, new_decoder, token_loss

__all__ = [
    "Run",
    "Table",
    "bytes_per_parameter",
    "check",
    "cipher_batches",
    "controls",
    "evaluate_decoder",
    "evaluate_halves",
    "expect",
    "flat_weights",
    "frequencies",
    "masked_batches",
    "new_decoder",
    "plot_frozen",
    "plot_paths",
    "plot_positions",
    "plot_runs",
    "pretrained_decoder",
    "recorded",
    "run_table",
    "show_decoder",
    "show_task",
    "start",
    "title",
    "token_loss",
]
