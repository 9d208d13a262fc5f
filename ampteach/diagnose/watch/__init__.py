"""`watch` and `ampteach watch`, with what only they need.

`watcher` installs the hooks, and `session` routes their events. `headroom` and `saved_step` listen
as checks do, and find no fault. Importing them registers them.
"""

from ampteach.diagnose.watch import headroom, saved_step

__all__ = ["headroom", "saved_step"]
