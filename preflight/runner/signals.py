"""Signals during a run, and their dispositions for the job that follows it."""

import signal
from collections.abc import Callable

_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Signals:
    def __init__(self) -> None:
        self.caught: signal.Signals | None = None
        self._ignored = {number for number in _ENDING if signal.getsignal(number) is signal.SIG_IGN}
        self.on_signal: Callable[[signal.Signals], None] = lambda _: None
        # nohup asks for the run to outlive its terminal.
        for number in set(_ENDING) - (self._ignored & {signal.SIGHUP}):
            signal.signal(number, self._catch)

    def restore(self) -> None:
        for number in _ENDING:
            signal.signal(number, signal.SIG_IGN if number in self._ignored else signal.SIG_DFL)
        # Python ignores these as it starts, and that would survive exec.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)

    def _catch(self, number: int, _: object) -> None:
        self.caught = signal.Signals(number)
        self.on_signal(self.caught)
