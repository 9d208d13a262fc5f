"""What lesson 10 uses."""

from ampteach.cases.small.fp8 import layer_gradients
from ampteach.precision.fp8 import has_fp8
from ampteach.teaching.display.curves import plot_runs
from ampteach.teaching.display.tables import Table, run_table
from ampteach.teaching.exercises.checker import check
from ampteach.teaching.figures.fp8 import plot_gradients, plot_lost, plot_spike, plot_values
from ampteach.teaching.notebook.decoder import start
from ampteach.teaching.notebook.lesson import controls
from ampteach.teaching.notebook.recorded import recorded
from ampteach.teaching.notebook.statements import expect, title
from ampteach.teaching.widgets.blocks import block_table
from ampteach.training.networks.fp8_linear import Fp8Linear, share_lost, use_fp8
from ampteach.training.record import Run
from ampteach.training.tasks.cipher import cipher_batches, evaluate_decoder, new_decoder, token_loss

__all__ = [
    "Fp8Linear",
    "Run",
    "Table",
    "block_table",
    "check",
    "cipher_batches",
    "controls",
    "evaluate_decoder",
    "expect",
    "has_fp8",
    "layer_gradients",
    "new_decoder",
    "plot_gradients",
    "plot_lost",
    "plot_runs",
    "plot_spike",
    "plot_values",
    "recorded",
    "run_table",
    "share_lost",
    "start",
    "title",
    "token_loss",
    "use_fp8",
]
