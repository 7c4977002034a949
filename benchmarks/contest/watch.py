"""Runs one trainer for a few steps, and notes its metrics and its memory. Needs Linux."""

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
_POLL_SECONDS = 1.0  # reading a process's memory takes CPU time from what is being timed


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
    """Kills `command` once it has written `steps` lines to `run/metrics.jsonl` in `folder`.

    Host memory is the kernel's record of the largest process's resident peak, plus the most that
    all the others held privately at one time. So what a worker shares with it counts once.
    """
    folder.mkdir(parents=True, exist_ok=True)
    metrics, log = folder / "run/metrics.jsonl", folder / "log.txt"
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}
    # One GPU: ms-swift would spread the model over all that it sees.
    environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    with log.open("w") as output:
        root = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=environment)
    # Being terminated must go through `finally` too, or the endless run would outlive us.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped by SIGTERM."))
    largest = others = 0
    try:
        while True:
            time.sleep(_POLL_SECONDS)
            ended = root.poll() is not None
            lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
            if not ended:
                peaks = {process: _resident_peak(process) for process in family(root)}
                trainer = max(peaks, key=peaks.__getitem__)
                largest = max(largest, peaks.pop(trainer))
                others = max(others, sum(memory(process, "uss") for process in peaks))
            if len(lines) >= steps:
                return Watched(list(map(json.loads, lines[:steps])), (largest + others) / 1e9)
            if ended:
                ending = "\n".join(log.read_text().splitlines()[-15:])
                raise Failed(f"exit code {root.returncode} after {len(lines)} steps:\n{ending}")
    finally:
        for process in family(root):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        root.wait()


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
