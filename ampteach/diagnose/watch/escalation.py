"""When the light level traces. Time is counted in steps."""

TRACED_STEPS = 10
LONGEST_REST = 1000


class Escalation:
    """After damage, trace some steps in case it recurs. Each time, rest longer before the next."""

    def __init__(self) -> None:
        self._wanted = False
        self._until = self._rest_until = self._rest = 0
        self._last_damage: int | None = None
        self.explained = False  # whether the latest unbroken run of damaged steps has a cause

    def see_damage(self, step: int, explained: bool) -> bool:
        """Returns whether this damage begins a new run of damaged steps."""
        new = self._last_damage is None or step > self._last_damage + 1
        self._last_damage = max(step, self._last_damage or 0)  # a check may have held it back
        self.explained = explained or (self.explained and not new)
        self._wanted = not self.explained
        return new

    def suspect(self) -> None:
        self._wanted = True

    def restart(self) -> None:
        """The weights were rolled back. What ruined them may well come again."""
        self._wanted, self._last_damage, self._rest_until = True, None, 0

    def traces(self, step: int) -> bool:
        if self._wanted and step >= self._rest_until:
            self._until = step + TRACED_STEPS
            self._rest_until = self._until + self._rest
            self._rest = min(max(2 * self._rest, TRACED_STEPS), LONGEST_REST)
        self._wanted = False
        return step < self._until
