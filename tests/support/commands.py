"""Runs commands in forks of the test process, which inherit its imports."""

import contextlib
import importlib
import json
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple


class Result(NamedTuple):
    """A finished command's exit status, stdout and stderr."""

    code: int
    out: str
    err: str


class RunningCommand:
    """A command that runs in its own process group. `out` and `err` are its output so far."""

    def __init__(self, main, arguments, cwd=None, env=None):
        self._folder = tempfile.TemporaryDirectory(prefix="nemo-vlm-test-")
        self._streams = [Path(self._folder.name, name) for name in ("out", "err")]
        for stream in self._streams:
            stream.touch()
        self._process = multiprocessing.get_context("fork").Process(
            target=self._run, args=(main, arguments, cwd or self._folder.name, env or {})
        )
        self._process.start()
        self.pid = self._process.pid

    @property
    def out(self):
        return self._streams[0].read_text(errors="replace")

    @property
    def err(self):
        return self._streams[1].read_text(errors="replace")

    @property
    def running(self):
        return self._process.is_alive()

    def wait_until(self, condition, timeout=300):
        """Waits until `condition()` is true, and fails if the command ends or times out first."""
        deadline = time.monotonic() + timeout
        while not condition():
            if not self.running or time.monotonic() > deadline:
                self.kill()
                assert condition(), f"the condition was never met:\n{self.out}\n{self.err}"
            time.sleep(0.02)

    def wait(self, timeout=600):
        """Waits for the command and returns its result. After signal n, the code is -n."""
        self.wait_until(lambda: not self.running, timeout)
        return Result(self._process.exitcode, self.out, self.err)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)

    def _run(self, main, arguments, cwd, env):
        os.setsid()
        os.chdir(cwd)
        for name, value in env.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = str(value)
        for descriptor, stream in enumerate(self._streams, start=1):
            os.dup2(os.open(stream, os.O_WRONLY | os.O_APPEND), descriptor)
        # Pytest's replacement streams would swallow the output.
        sys.stdout, sys.stderr = (os.fdopen(n, "w", buffering=1, closefd=False) for n in (1, 2))
        logging.getLogger().handlers.clear()
        logging.getLogger("nemo_vlm").handlers.clear()
        sys.argv = ["nemo-vlm", *map(str, arguments)]
        sys.exit(main())


def in_a_fork(function):
    """Runs `function` in a fork, as the test process must never join a process group."""
    result = RunningCommand(function, []).wait()
    assert result.code == 0, result.out + result.err


def start_command(name, *overrides, cwd=None, env=None):
    """Starts `nemo-vlm-<name>`, by default in an empty folder. None in `env` unsets a variable."""
    module = importlib.import_module(f"nemo_vlm.cli.{name.replace('-', '_')}")
    return RunningCommand(module.main, overrides, cwd, env)


def run_command(name, *overrides, cwd=None, env=None):
    """Runs `nemo-vlm-<name>` to its end, and returns its `Result`."""
    return start_command(name, *overrides, cwd=cwd, env=env).wait()


def read_metrics(run_dir, first_validation=False):
    """Returns the rows of metrics.jsonl, without step 0's unless `first_validation` is set."""
    lines = Path(run_dir, "metrics.jsonl").read_text().splitlines()
    return [row for row in map(json.loads, lines) if first_validation or row.get("step") != 0]
