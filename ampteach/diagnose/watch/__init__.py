"""`watch` and `ampteach watch`, with what only they need.

`watcher` installs the hooks, and `session` routes their events. `headroom`, `process_group` and
`saved_step` listen as checks do, and find no fault. Importing them registers them.
"""

from ampteach.diagnose.watch import headroom, process_group, saved_step

__all__ = ["headroom", "process_group", "saved_step"]
