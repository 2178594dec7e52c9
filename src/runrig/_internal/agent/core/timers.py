"""Actions that wait for a clock that someone else reads."""

from collections.abc import Callable

from runrig._internal.base.deadlines import Deadlines

Action = Callable[[], None]


class Timers:
    """The core's clock, and the actions that wait for it.

    An action is a bound method, and has at most one deadline: setting another replaces that.
    """

    def __init__(self) -> None:
        self.now = 0.0
        self._deadlines: Deadlines[Action] = Deadlines()

    def after(self, seconds: float, action: Action) -> None:
        self._deadlines.set(action, self.now + seconds)

    def at(self, when: float, action: Action) -> None:
        self._deadlines.set(action, when)

    def cancel(self, action: Action) -> None:
        self._deadlines.cancel(action)

    def earliest(self) -> float:
        return self._deadlines.earliest()

    def run_due(self) -> None:
        for action in self._deadlines.pop_due(self.now):
            action()
