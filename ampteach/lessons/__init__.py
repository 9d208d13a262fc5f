"""One namespace for each notebook: the few names that it uses, besides `ampteach` and `fixes`."""

from ampteach.requirements import require_torch

require_torch()
