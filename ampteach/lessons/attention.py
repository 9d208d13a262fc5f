"""What lesson 09 uses."""

from ampteach.cases.probes.serving import trained_in_bf16
from ampteach.teaching.display.tables import Table, run_table
from ampteach.teaching.exercises.checker import check
from ampteach.teaching.figures.attention import plot_attention, plot_logits, plot_peaks
from ampteach.teaching.notebook.decoder import show_decoder, start
from ampteach.teaching.notebook.lesson import controls
from ampteach.teaching.notebook.recorded import recorded
from ampteach.teaching.notebook.statements import expect, title
from ampteach.training.measurements.attention import AttentionProbe, attention_of
from ampteach.training.record import Run
from ampteach.training.tasks.cipher import (
    cipher_batches,
    evaluate_decoder,
    held_out_batch,
    new_decoder,
    token_loss,
)

__all__ = [
    "AttentionProbe",
    "Run",
    "Table",
    "attention_of",
    "check",
    "cipher_batches",
    "controls",
    "evaluate_decoder",
    "expect",
    "held_out_batch",
    "new_decoder",
    "plot_attention",
    "plot_logits",
    "plot_peaks",
    "recorded",
    "run_table",
    "show_decoder",
    "start",
    "title",
    "token_loss",
    "trained_in_bf16",
]
