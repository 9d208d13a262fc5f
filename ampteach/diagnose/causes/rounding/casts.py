"""Notes the lines that cast weights, buffers or state, so that other checks can name them."""

import torch

from ampteach.diagnose.core.calls import Call
from ampteach.diagnose.core.loop.check import Check, at_once
from ampteach.diagnose.core.tensors import HALF


class NoteCasts(Check):
    @at_once(Call, operators=lambda operator: operator.name == "_to_copy")
    def note(self, call: Call) -> None:
        if call.site.module is None and call.results[0].dtype in HALF:
            source = call.args[0]
            if source.dtype == torch.float32 and source.grad_fn is None:
                self.run.casts.add(source, call.results[0], call.site)
