"""Measures a whole process, from its start to its exit. Needs Linux."""

import os
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from threading import Event, Thread

import psutil

from benchmarks.contest.watch import Failed, family, memory

_SAMPLE_SECONDS = 0.5


@dataclass(frozen=True)
class Measurement:
    seconds: float
    gigabytes: float


def measure(command: Sequence[str], folder: Path, environment: dict[str, str]) -> Measurement:
    """Runs a command in `folder`, and writes its output to `stdout` and `stderr` there.

    The memory is the largest process's resident peak, by the kernel's record, plus the peak of
    what the other processes hold privately. So the pages that they share count once.
    """
    others, ended = [0], Event()

    def sample() -> None:
        while not ended.wait(_SAMPLE_SECONDS):
            smaller = sorted(family(process), key=_resident)[:-1]
            others.append(sum(memory(each, "uss") for each in smaller))

    with (folder / "stdout").open("w") as out, (folder / "stderr").open("w") as errors:
        began = time.perf_counter()
        process = psutil.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=errors,
        )
        Thread(target=sample, daemon=True).start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        ended.set()
    if status:
        raise Failed(f"{' '.join(command)} failed:\n{(folder / 'stderr').read_text()[-3000:]}")
    return Measurement(seconds, (1024 * usage.ru_maxrss + max(others)) / 1e9)


def _resident(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.NoSuchProcess:
        return 0
