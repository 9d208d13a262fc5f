"""Run the reader's program many times, without harm to their files and without a hang.

`scratch` holds the copy of the working folder. `guard` keeps one run's writes inside it: `writes`
sees them, `exemptions` lists where else they may go, and `landlock` has the kernel enforce that.
`processes` starts a run, and ends it with all that it started.
"""

from ampteach.diagnose.bisect.isolation.processes import TimedOut, time_limit

__all__ = ["TimedOut", "time_limit"]
