"""Runs trainers for a few steps, and notes their metrics and their memory. Needs Linux."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
ENDLESS = 100_000  # steps
_TURN_SECONDS = 1.0


class Failed(Exception):
    """The trainer ended before its last step."""


@dataclass(frozen=True)
class Watched:
    rows: list[dict[str, float]]  # of metrics.jsonl
    host_gb: float


def train_command(overrides: Sequence[str], folder: Path) -> list[str]:
    """A run with no end in sight, so that its workers decode ahead all through the timed steps."""
    settings = [f"trainer.max_steps={ENDLESS}", f"run_dir={folder / 'run'}"]
    return [sys.executable, str(ROOT / "train.py"), *overrides, *settings]


def watch(command: Sequence[str], folder: Path, steps: int, threads: int) -> Watched:
    (result,) = race([(command, folder)], steps, threads)
    if isinstance(result, Failed):
        raise result
    return result


def race(
    entrants: Sequence[tuple[Sequence[str], Path]], steps: int, threads: int
) -> list[Watched | Failed]:
    """Runs each command until it has written `steps` lines to `run/metrics.jsonl` in its folder.

    Only one runs at a time, and the others are paused. A machine's speed drifts by more than the
    trainers differ, and with turns this short they all meet the same drift.
    """
    # Being terminated must go through `finally` too, or an endless run would outlive us.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped by SIGTERM."))
    runners: list[_Runner] = []
    try:
        for command, folder in entrants:
            runners.append(_Runner(command, folder, steps, threads))
        while left := [runner for runner in runners if not runner.result]:
            for runner in left:
                runner.take_turn(then_pause=len(left) > 1)
        return [runner.result for runner in runners if runner.result]
    finally:
        for runner in runners:
            runner.kill()


class _Runner:
    def __init__(self, command: Sequence[str], folder: Path, steps: int, threads: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.metrics, self.log = folder / "run/metrics.jsonl", folder / "log.txt"
        environment = os.environ | {
            **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads)),
            # ms-swift would spread the model over all the GPUs that it sees.
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        }
        with self.log.open("w") as log:
            self.root = psutil.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                process_group=0,
            )
        self.steps, self.largest, self.others = steps, 0, 0
        self.rows: list[dict[str, float]] = []
        self.pauses: list[tuple[float, float]] = []
        self.result: Watched | Failed | None = None
        self._pause()

    def take_turn(self, then_pause: bool) -> None:
        if self.paused_at:
            self.pauses.append((self.paused_at, time.time()))
            self.paused_at = 0.0
            self._signal(signal.SIGCONT)
        time.sleep(_TURN_SECONDS)
        if then_pause:
            self._pause()
        ended = self.root.poll() is not None
        # Only once a step: reading workers' pages takes CPU time from what is being timed.
        if self._read_new_rows() and not ended:
            self._read_memory()
        if len(self.rows) >= self.steps:
            self.result = Watched(self.rows[: self.steps], (self.largest + self.others) / 1e9)
        elif ended:
            ending = "\n".join(self.log.read_text().splitlines()[-15:])
            self.result = Failed(
                f"exit code {self.root.returncode} after {len(self.rows)} steps:\n{ending}"
            )
        if self.result:
            self.kill()

    def kill(self) -> None:
        for process in family(self.root):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.root.wait()

    def _pause(self) -> None:
        self._signal(signal.SIGSTOP)
        self.paused_at = time.time()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.root.pid, number)

    def _read_new_rows(self) -> bool:
        lines = self.metrics.read_text().split("\n")[:-1] if self.metrics.exists() else []
        new = [json.loads(line) for line in lines[len(self.rows) :]]
        if new:
            discount_pauses(new, self.metrics.stat().st_mtime, self.pauses)
        self.rows += new
        return bool(new)

    def _read_memory(self) -> None:
        """The largest process's resident peak, by the kernel's record, and what the others hold
        privately. So what a worker shares with it counts once.
        """
        peaks = {process: _resident_peak(process) for process in family(self.root)}
        self.largest = max(self.largest, peaks.pop(max(peaks, key=peaks.__getitem__)))
        self.others = max(self.others, sum(memory(process, "uss") for process in peaks))


def discount_pauses(
    rows: list[dict[str, float]], end: float, pauses: Sequence[tuple[float, float]]
) -> None:
    """A trainer's own clock runs on while it is paused. `end` is when the last row's step ended."""
    for row in reversed(rows):
        start = end - row["perf/step_s"]
        row["perf/step_s"] -= sum(max(min(end, b) - max(start, a), 0) for a, b in pauses)
        end = start


def family(root: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return [root, *root.children(recursive=True)]
    return [root]


def memory(process: psutil.Process, kind: str) -> int:
    """Bytes: `uss` is what it alone holds, and `pss` adds its fair part of what it shares."""
    with suppress(psutil.NoSuchProcess):
        return getattr(process.memory_full_info(), kind)
    return 0


def _resident_peak(process: psutil.Process) -> int:
    with suppress(FileNotFoundError, ProcessLookupError):
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return 1024 * int(line.split()[1])
    return 0
