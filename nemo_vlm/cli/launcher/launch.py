"""Starts this process's ranks and supervises them.

A rank is always a child process, even if it is the only one, and even under torchrun or SLURM. That
leaves a process outside the job to explain a killed rank, forward signals and requeue the job.
"""

import contextlib
import fcntl
import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from nemo_vlm.cli.launcher.cluster import LocalRanks, count_gpus, local_ranks, threads_per_rank
from nemo_vlm.cli.launcher.console import announce_imports
from nemo_vlm.cli.launcher.rank import Job, RankResult, run_rank
from nemo_vlm.cli.launcher.requeue import requeue_if_preempted
from nemo_vlm.cli.launcher.restarts import RestartMonitor
from nemo_vlm.config.errors import UserError
from nemo_vlm.config.run import RunConfig, TrainerConfig
from nemo_vlm.parallel.device.allocator import prefer_huge_pages
from nemo_vlm.printable import ignore_write_errors
from nemo_vlm.run_folder.folder import RunFolder
from nemo_vlm.run_folder.recovery import WATCH_VARIABLE
from nemo_vlm.run_folder.secrets import scrub
from nemo_vlm.training.interruptions import STOP_SIGNALS, handled_signals
from nemo_vlm.training.memory_errors import explain_fatal_signal

logger = logging.getLogger(__name__)

# After a rank ends with a nonzero status, the other ranks get this many seconds to end or to report
# the real cause. It depends on how that rank ended.
_GRACE_SECONDS = {"failed": 0.0, "lost peer": 10.0, "stopped": 20.0, "returned": 20.0}


@dataclass
class _RankProcess:
    """A rank's child process, and the pipe through which it sends its result."""

    number: int
    process: BaseProcess
    pipe: Connection
    result: RankResult | None = None


def print_to_stderr(message: str) -> None:
    """Prints a message to stderr, unless that fails."""
    with ignore_write_errors(sys.stderr):
        print(message, file=sys.stderr)


def launch(
    config: RunConfig,
    job: Job,
    precheck: Callable[[RunConfig], None] | None = None,
    report: Callable[[str], object] = print_to_stderr,
) -> int:
    """Runs `job` on each of this process's ranks, and waits for them to end.

    Args:
        config: The config that is passed to `job`.
        job: The function that each rank runs. It must be picklable, and should import torch only
            when it is called.
        precheck: Validates the run before the slow imports. It is skipped if other launchers take
            part, because their ranks may have started already.
        report: Receives the message that says why the job failed or stopped.

    Returns:
        The exit status, which is 128 + n after signal n.
    """
    started = time.time()
    local = local_ranks(config.trainer)
    gpus = count_gpus()
    if 0 < gpus < config.trainer.devices:
        raise UserError(
            f"trainer.devices={config.trainer.devices}, but this process sees {gpus} GPU(s). "
            f"Use trainer.devices={gpus}, or set CUDA_VISIBLE_DEVICES= to run on the CPU."
        )
    if precheck and local.master is None:
        precheck(config)
    if local.master:
        _warn_if_unknown(local.master[0])
    if not gpus:
        prefer_huge_pages()
    announce_imports()
    submitit_handler = signal.getsignal(signal.SIGUSR2)
    signals: list[int] = []
    with handling_signals(signals.append):
        if not gpus and len(local.ranks) > 1:
            # Import once, before the ranks are forked.
            import nemo_vlm.training.run  # noqa: F401
        result = _run_with_oom_restarts(config, job, local, gpus, signals)
        if result.kind != "stopped":
            if result.message and _should_report_error(result, local, started):
                report(scrub(result.message, config))
        elif 0 in local.ranks:
            try:
                requeue_if_preempted({*signals, result.code - 128}, submitit_handler)
            finally:
                report(result.message)
        elif local.starter == "user":
            report(result.message)
        else:
            time.sleep(2)  # exiting may end the whole job before rank 0's launcher has requeued it
    return result.code


def _warn_if_unknown(host: str) -> None:
    """Warns if the first node's name does not resolve. In Kubernetes, it may do so later."""
    try:
        socket.getaddrinfo(host, None)
    except (OSError, UnicodeError):
        logger.warning(
            "The host name %s is unknown here. Check MASTER_ADDR. The ranks keep trying it for "
            "strategy.timeout_minutes.",
            host,
        )


def _run_with_oom_restarts(
    config: RunConfig, job: Job, local: LocalRanks, gpus: int, signals: list[int]
) -> RankResult:
    """Runs the ranks, and restarts them whenever a rank on any node runs out of memory."""
    store = None
    while True:
        with tempfile.TemporaryDirectory(prefix="nemo-vlm-") as scratch:
            monitor = RestartMonitor(Path(scratch, "watch"))
            variables = {WATCH_VARIABLE: str(monitor.file)}
            if store or not local.master:
                variables["NEMO_VLM_STORE"] = str(store or Path(scratch, "store"))
            with _start_ranks(config, job, local, gpus, variables) as ranks:
                result = _supervise(ranks, signals, config, local, monitor)
            if store and 0 in local.ranks:
                store.unlink(missing_ok=True)
            if result.kind == "lost peer" and local.master:
                time.sleep(2)  # give the lost rank's launcher time to report the cause
            if not (recovery := monitor.pending_restart()) or not result.code:
                return result
        if signals:
            return RankResult(
                "stopped", 128 + signals[0], _stop_message("while out of memory", config.run_dir)
            )
        if 0 in local.ranks:
            logger.warning(
                "A rank ran out of memory. The run resumes from its last checkpoint with %s.",
                recovery,
            )
        store = monitor.store if local.master else None


@contextlib.contextmanager
def handling_signals(handle: Callable[[int], None]) -> Iterator[None]:
    """Calls `handle` with the number of each stop signal that arrives during the block."""
    previous_handlers = {n: signal.signal(n, lambda n, _: handle(n)) for n in handled_signals()}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _start_ranks(
    config: RunConfig, job: Job, local: LocalRanks, gpus: int, variables: dict[str, str]
) -> Iterator[list[_RankProcess]]:
    """Starts a process for each local rank, and kills them all when the block ends."""
    # On a GPU machine, a process that has imported torch may have initialized CUDA, which does not
    # survive a fork.
    context: Any = multiprocessing.get_context(
        "spawn" if gpus and "torch" in sys.modules else "fork"
    )
    ranks = []
    try:
        # Block stop signals until each child has reset the handlers that it inherits.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        for number in local.ranks:
            environment = _rank_environment(config.trainer, local, number) | variables
            receiver, sender = context.Pipe(duplex=False)
            arguments = (job, config, environment, os.getpid(), sender)
            process = context.Process(target=run_rank, args=arguments)
            process.start()
            sender.close()
            ranks.append(_RankProcess(number, process, receiver))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        yield ranks
    finally:
        for rank in ranks:
            rank.process.kill()
        for rank in ranks:
            rank.process.join()
            rank.pipe.close()


def _rank_environment(trainer: TrainerConfig, local: LocalRanks, rank: int) -> dict[str, str]:
    """Returns a rank's environment variables, under the names that torchrun uses."""
    values: dict[str, object] = {
        "RANK": rank,
        "LOCAL_RANK": local.ranks[rank],
        "NODE_RANK": rank // trainer.devices,
        "WORLD_SIZE": trainer.world_size,
        "LOCAL_WORLD_SIZE": trainer.devices,
        "OMP_NUM_THREADS": threads_per_rank(trainer),
    }
    if local.master:
        values["MASTER_ADDR"], values["MASTER_PORT"] = local.master
    return {name: str(value) for name, value in values.items()}


def _supervise(
    ranks: list[_RankProcess],
    signals: list[int],
    config: RunConfig,
    local: LocalRanks,
    monitor: RestartMonitor,
) -> RankResult:
    """Forwards signals to the ranks, and waits until the job's result is known.

    If several ranks end with an error, it returns the result that most likely names the cause.
    """
    parent, signal_forwarded = os.getppid(), False
    while True:
        if signals.count(signal.SIGINT) > 1:
            return RankResult(
                "stopped", 128 + signal.SIGINT, _stop_message("at once", config.run_dir)
            )
        if local.ends_with_starter and os.getppid() != parent:
            return RankResult("failed", 1, f"{local.starter} died, so its ranks were stopped.")
        running = [rank for rank in ranks if rank.result is None]
        if signals and not signal_forwarded:
            signal_forwarded = True
            for rank in running:
                if rank.process.pid and rank.process.is_alive():
                    os.kill(rank.process.pid, signals[0])
            if signals[0] == signal.SIGINT and RunFolder(config.run_dir).record():
                logger.info("Finishing the step and saving it. Ctrl-C again stops at once.")
        wait([rank.pipe for rank in running], timeout=0.1)
        for rank in running:
            rank.result = _poll_rank(rank, config)
            if rank.result and rank.process.exitcode == -signal.SIGKILL and not count_gpus():
                monitor.record_oom_kill()
        if local.master and monitor.pending_restart(read_now=False):
            return RankResult("failed", 1, "Another rank ran out of memory.")
        failures = [rank.result for rank in ranks if rank.result and rank.result.code]
        overdue = any(
            time.monotonic() >= failure.time + _GRACE_SECONDS[failure.kind] for failure in failures
        )
        if overdue or all(rank.result for rank in ranks):
            priority = ("failed", "stopped", "returned", "lost peer")
            by_priority = sorted(
                failures, key=lambda failure: (priority.index(failure.kind), failure.time)
            )
            return by_priority[0] if by_priority else RankResult("returned", 0)


def _poll_rank(rank: _RankProcess, config: RunConfig) -> RankResult | None:
    """Returns a rank's result, or None if the rank is still running."""
    # Read first, so that the result of a rank that has exited is already in the pipe.
    code = rank.process.exitcode
    with contextlib.suppress(EOFError):
        if rank.pipe.poll():
            return rank.pipe.recv()
    if code is None:
        return None
    if -code in STOP_SIGNALS:
        message = _stop_message(f"by {signal.Signals(-code).name}", config.run_dir)
        # No grace period, because a checkpoint needs every rank.
        return RankResult("stopped", 128 - code, message, time=0.0)
    if code < 0:
        message = explain_fatal_signal(f"Rank {rank.number}", -code, config)
        return RankResult("failed", 1, f"Error: {message}", time=0.0)
    message = f"Rank {rank.number} exited abruptly with status {code}."
    return RankResult("failed", code or 1, message)


def _stop_message(how: str, run_dir: str) -> str:
    """Returns a message that says how the run was stopped and, if it can be, how to resume it."""
    folder = RunFolder(run_dir)
    return f"Stopped {how}. {folder.how_to_resume}" if folder.record() else f"Stopped {how}."


def _should_report_error(result: RankResult, local: LocalRanks, started: float) -> bool:
    """Returns whether this is the first launcher on its node to report an error.

    torchrun and SLURM start a launcher for each rank, and each would print the same message.
    """
    if local.starter == "user" or local.master is None:
        return True
    marker = Path(tempfile.gettempdir(), f"nemo-vlm-{os.getuid()}-{local.master[1]}.failed")
    try:
        descriptor = os.open(marker, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        with os.fdopen(descriptor, "r+") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            if float(file.read() or 0) > started:
                return False
            file.seek(0)
            file.write(f"{time.time():.6f}")
    except (OSError, ValueError):
        pass
    return True
