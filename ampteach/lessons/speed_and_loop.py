"""What lesson 11 uses."""

from ampteach.teaching.decoder import show_decoder, start
from ampteach.teaching.exercises.checker import check
from ampteach.teaching.gains import beside_recorded, plot_products, plot_steps
from ampteach.teaching.memory import explore_memory, plot_memory
from ampteach.teaching.schedule import plot_logs, plot_warm_up
from ampteach.teaching.statements import expect, title
from ampteach.teaching.tables import Table
from ampteach.training.cipher import held_out_batch, new_decoder, token_loss, uneven_batches
from ampteach.training.gains import count_calls, recorded_gains
from ampteach.training.memory import resnet_memory

__all__ = [
    "Table",
    "beside_recorded",
    "check",
    "count_calls",
    "expect",
    "explore_memory",
    "held_out_batch",
    "new_decoder",
    "plot_logs",
    "plot_memory",
    "plot_products",
    "plot_steps",
    "plot_warm_up",
    "recorded_gains",
    "resnet_memory",
    "show_decoder",
    "start",
    "title",
    "token_loss",
    "uneven_batches",
]
