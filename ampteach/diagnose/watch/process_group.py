"""Keep gloo's process group alive until the watch ends, so that freeing it cannot deadlock.

The tracer gives DDP's buckets Python objects, and gloo's thread needs the GIL to let go of those.
If a DDP model is the group's last owner, it waits for that thread with the GIL held. The group's
own Python object releases the GIL first, so it must go last.
"""

import torch.distributed as dist

from ampteach.diagnose.core.loop.check import Check, at_once
from ampteach.diagnose.core.loop.events import Backward, End


class KeptProcessGroup(Check):
    _group: object = None

    @at_once(Backward)
    def keep(self, event: Backward) -> None:
        if dist.is_available() and dist.is_initialized() and dist.get_backend() == "gloo":
            self._group = dist.group.WORLD

    @at_once(End)
    def let_go(self, event: End) -> None:
        self._group = None
