"""The signals that ask a run to save and stop."""

import signal

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP)


def handled_signals() -> list[signal.Signals]:
    """The stop signals, but for SIGHUP under `nohup`, which asks a run to outlive its terminal."""
    is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (is_nohup and number == signal.SIGHUP)]


class Stopped(Exception):
    """A run has saved and stopped, as a signal asked. The message says how to resume."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(message)
        self.signal = number


class StopRequest:
    """Notes the first stop signal. A handler can do no more: it may interrupt a collective."""

    def __init__(self) -> None:
        self.signal = 0

    def listen(self) -> None:
        for number in handled_signals():
            signal.signal(number, self._note)

    def stop_listening(self) -> None:
        """From now on a stop signal ends the process at once."""
        for number in handled_signals():
            signal.signal(number, signal.SIG_DFL)

    def _note(self, number: int, frame: object) -> None:
        self.signal = self.signal or number
