"""Run the reader's program many times, without harm to their files and without a hang.

`scratch` holds the copy of the working folder. `guard` keeps one run's writes inside it: `writes`
sees them, `places` lists the exceptions, and `landlock` has the kernel enforce the same.
`processes` starts a run, and ends it with all that it started.
"""

from ampteach.diagnose.bisect.isolation.guard import Guard, guarded, out_of_reach
from ampteach.diagnose.bisect.isolation.processes import Ended, TimedOut, in_child, time_limit
from ampteach.diagnose.bisect.isolation.scratch import Scratch

__all__ = [
    "Ended",
    "Guard",
    "Scratch",
    "TimedOut",
    "guarded",
    "in_child",
    "out_of_reach",
    "time_limit",
]
