"""Runs a job in one rank's process, and sends the result to the launcher."""

import atexit
import contextlib
import gc
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Literal, NoReturn

from nemo_vlm.cli.launcher.console import configure_console
from nemo_vlm.config.errors import UserError
from nemo_vlm.config.run import RunConfig
from nemo_vlm.parallel.environment import set_cuda_queues
from nemo_vlm.processes import end_with_parent
from nemo_vlm.training.interruptions import STOP_SIGNALS, Stopped, handled_signals
from nemo_vlm.training.memory_errors import explain_memory_error

Job = Callable[[RunConfig], int | None]

_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Connection was likely closed|Broken pipe.*gloo"
    r"|gloo.*(Broken pipe|Read error|Socket closed)|ncclRemoteError|remote process exited"
)
_TIMED_OUT = re.compile(
    r"Timed out (waiting|after)|wait timeout after|client socket has timed out"
    r"|collective operation timeout"
)
_LOST_NODE = re.compile(r"gloo.*(Connection timed out|No route to host|Network is unreachable)")
_WRONG_INTERFACE = re.compile(r"connectFullMesh failed|Unable to find address for")


@dataclass(frozen=True)
class RankResult:
    """How a rank ended. "lost peer" means that it failed only because another rank did."""

    kind: Literal["returned", "stopped", "failed", "lost peer"]
    code: int  # the exit status
    message: str = ""
    time: float = field(default_factory=time.monotonic)


def run_rank(
    job: Job, config: RunConfig, environment: dict[str, str], launcher_pid: int, pipe: Connection
) -> NoReturn:
    """Runs `job` as one rank, sends its `RankResult` to the launcher, and waits to be killed.

    Args:
        job: The function to run.
        config: The argument for `job`.
        environment: The environment variables to set, such as RANK and WORLD_SIZE.
        launcher_pid: The launcher's process id. The rank exits if the launcher does.
        pipe: The connection for sending the result.
    """
    gc.freeze()  # collecting inherited objects would only trigger copy-on-write of their pages
    end_with_parent(launcher_pid)
    _kill_children_on_exit()
    for number in handled_signals():  # until training starts there is nothing to save
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    atexit._clear()  # the inherited exit handlers belong to the launcher
    os.environ.update(environment)
    configure_console()
    set_cuda_queues(config.strategy)
    if torch := sys.modules.get("torch"):  # torch was imported before OMP_NUM_THREADS was set
        torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    try:
        result = RankResult("returned", job(config) or 0)
    except BaseException as error:
        result = _result_from_exception(error, config, environment["RANK"])
    # After a failure, exit handlers could hang waiting for another rank.
    if result.kind in ("returned", "stopped"):
        atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    pipe.send(result)
    while True:  # wait to be killed: exiting now would disconnect ranks that are still working
        time.sleep(60)


def _result_from_exception(error: BaseException, config: RunConfig, rank: str) -> RankResult:
    """Turns an exception into a result, with a short message if the cause is a known one."""
    if isinstance(error, Stopped):
        return RankResult("stopped", 128 + error.signal, str(error))
    if isinstance(error, UserError):
        return RankResult("failed", 1, f"Error: {error}")
    if isinstance(error, SystemExit) and not error.code:
        return RankResult("returned", 0)
    if shortage := explain_memory_error(error, config):
        return RankResult("failed", 1, f"Error: {shortage}")
    if _WRONG_INTERFACE.search(str(error)) and not _LOST_PEER.search(str(error)):
        message = (
            f"Error: Rank {rank} could not reach the others through the network interface "
            f"{os.environ.get('GLOO_SOCKET_IFNAME', 'that gloo chose')}: "
            f"{str(error).splitlines()[0]}\nOn each node, set GLOO_SOCKET_IFNAME to an interface "
            "that the other nodes can reach. `ip -brief address` lists them."
        )
        return RankResult("failed", 1, message)
    if _LOST_NODE.search(str(error)):
        message = (
            f"Error: Rank {rank} lost its connection to another node. That node or the network is "
            "down. Once it is back, run the same command again on every node."
        )
        return RankResult("failed", 1, message)
    if isinstance(error, RuntimeError) and "EADDRINUSE" in str(error):
        message = (
            f"Error: Port {os.environ.get('MASTER_PORT')} is in use on the first node. "
            "Set MASTER_PORT to a free one on every node."
        )
        return RankResult("failed", 1, message)
    if _LOST_PEER.search(str(error)):
        message = f"Rank {rank} lost another rank, whose output has the cause."
        return RankResult("lost peer", 1, message)
    if config.trainer.world_size > 1 and _TIMED_OUT.search(str(error)):
        message = (
            f"Rank {rank} timed out waiting for another rank, which is stuck, unreachable or never "
            "started. If that rank is only slow, raise strategy.timeout_minutes "
            f"(now {config.strategy.timeout_minutes:g})."
        )
        return RankResult("lost peer", 1, message)
    heading = f"Rank {rank} failed:\n" if config.trainer.world_size > 1 else ""
    return RankResult("failed", 1, heading + "".join(traceback.format_exception(error)).rstrip())


def _kill_children_on_exit() -> None:
    """Makes data workers and checkpoint writers end with the rank, even a killed one."""
    parent_pid = os.getpid()

    def in_child() -> None:
        """Makes a forked child process exit when its parent does."""
        nonlocal parent_pid
        end_with_parent(parent_pid)
        parent_pid = os.getpid()

    os.register_at_fork(after_in_child=in_child)
