"""Internal: `watch`, which observes a training loop and explains what went wrong.

    hooks -> numbers on the device -> one late copy -> Readings -> checks -> ledger -> Report
                                                          | damage
                                                        trace -> operator events -> checks

`symptoms` holds the checks that count what happened, and `causes` those that give a cause.
They, `capture`, `trace` and `report` import only `core`, and `causes` also `experiment`. `watch`
joins them.
"""

from ampteach.diagnose import causes, symptoms  # a saved report needs their kinds

__all__ = ["causes", "symptoms"]
