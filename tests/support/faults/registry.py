"""Every test loop of `watch`, by name, with what its report must say."""

import inspect
from dataclasses import dataclass

FAULTY, HEALTHY = {}, {}


@dataclass
class Loop:
    build: object
    steps: int
    kind: str | None = None
    says: str = ""  # words of the true cause
    advises: str = ""  # words of the fix that `fixed` applies
    step: int | None = None  # on which it begins, if not at the start
    phase: str | None = None
    module: str | None = None
    scored: bool = False  # each step returns a figure that the fault makes worse

    @property
    def lines(self):
        lines, first = inspect.getsourcelines(self.build)
        return [first + n for n, text in enumerate(lines) if text.endswith("# here\n")]


def _into(loops, steps, **expected):
    def register(build):
        assert build.__name__ not in loops
        loops[build.__name__] = Loop(build, steps, **expected)
        return build

    return register


def faulty(kind, says, advises, steps=30, step=None):
    return _into(FAULTY, steps, kind=kind, says=says, advises=advises, step=step, scored=True)


def faulty_at(kind, phase, module=None, steps=14):
    return _into(FAULTY, steps, kind=kind, phase=phase, module=module)


def healthy(steps=30):
    return _into(HEALTHY, steps)
