"""Works out from the environment which ranks this process starts, and what hardware they get."""

import importlib.metadata
import os
import re
import subprocess
from dataclasses import dataclass
from typing import Literal

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.paths import is_interactive_job
from nemo_vlm.config.run import TrainerConfig

LOOPBACK = "127.0.0.1"
# SLURM's step ids for a batch script and salloc's shell start here.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class LocalRanks:
    """The ranks that this launcher process starts, and how they find the other ranks."""

    starter: Literal["user", "torchrun", "slurm", "submitit"]  # "submitit" means its local executor
    ranks: dict[int, int]  # global rank -> local rank
    master: tuple[str, str] | None = None  # address and port; None means a file rendezvous

    @property
    def ends_with_starter(self) -> bool:
        """Whether the run must end when the launcher's parent process does.

        This is false if torchrun's variables were set by a shell, and not by torchrun itself.
        """
        if self.starter == "torchrun":
            return "TORCHELASTIC_RUN_ID" in os.environ
        return self.starter != "user"


def local_ranks(trainer: TrainerConfig) -> LocalRanks:
    """Returns the ranks that this process starts, under torchrun, submitit, SLURM or a shell.

    Raises:
        UserError: The environment contradicts `trainer.devices` or `trainer.num_nodes`.
    """
    if {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys():
        return _under_torchrun(trainer)
    if os.environ.get("SUBMITIT_LOCAL_NTASKS", "1") != "1":
        return _under_local_submitit(trainer)
    if _is_slurm_task():
        return _under_slurm(trainer)
    if trainer.num_nodes == 1:
        return LocalRanks("user", {rank: rank for rank in range(trainer.devices)})
    return _on_one_of_several_nodes(trainer)


def _on_one_of_several_nodes(trainer: TrainerConfig) -> LocalRanks:
    """Returns this node's ranks when the user runs the command once on each node."""
    names = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK")
    if missing := [name for name in names if name not in os.environ]:
        raise UserError(
            f"trainer.num_nodes={trainer.num_nodes} needs {', '.join(missing)} in the environment. "
            "Set them on each node, or start the run with torchrun or srun."
        )
    address, port, node = (os.environ[name] for name in names)
    if not node.isdecimal() or int(node) >= trainer.num_nodes:
        raise UserError(f"NODE_RANK is {node}, and must be from 0 to {trainer.num_nodes - 1}.")
    first_rank = int(node) * trainer.devices
    ranks = {first_rank + local_rank: local_rank for local_rank in range(trainer.devices)}
    return LocalRanks("user", ranks, (address, port))


def _under_torchrun(trainer: TrainerConfig) -> LocalRanks:
    """Reads this process's rank and the master address from torchrun's variables."""
    tasks = int(os.environ["WORLD_SIZE"])
    nodes = tasks // int(os.environ.get("LOCAL_WORLD_SIZE", min(tasks, trainer.devices)))
    fix = f"--nnodes={trainer.num_nodes} --nproc-per-node={trainer.devices}"
    _check_task_count(trainer, "torchrun", tasks, nodes, fix)
    ranks = {int(os.environ["RANK"]): int(os.environ["LOCAL_RANK"])}
    if tasks == 1:
        return LocalRanks("torchrun", ranks)
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise UserError("RANK and WORLD_SIZE are set, so MASTER_ADDR and MASTER_PORT must be too.")
    return LocalRanks("torchrun", ranks, (os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]))


def _under_local_submitit(trainer: TrainerConfig) -> LocalRanks:
    """Reads this process's rank from the variables of submitit's local executor."""
    fix = f"hydra.launcher.tasks_per_node={trainer.devices}"
    _check_task_count(trainer, "submitit", int(os.environ["SUBMITIT_LOCAL_NTASKS"]), 1, fix)
    rank = int(os.environ["SUBMITIT_LOCAL_GLOBALID"])
    port = _master_port(os.environ["SUBMITIT_LOCAL_JOB_ID"])
    return LocalRanks("submitit", {rank: rank}, (LOOPBACK, port))


def _is_slurm_task() -> bool:
    """Returns whether `srun` started this command as one of several tasks of a step.

    A batch script and a shell in an allocation have SLURM's variables too, but they start all their
    ranks themselves. So does a step's only task.
    """
    if "SLURM_PROCID" not in os.environ or _count_slurm_tasks() < 2:
        return False
    if step := os.environ.get("SLURM_STEP_ID"):
        return step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP and not _is_in_pty_shell()
    # There is no step, or this is a container that received only some of the variables.
    return os.environ.get("ENVIRONMENT") != "BATCH" and not is_interactive_job()


def _count_slurm_tasks() -> int:
    """Counts this step's tasks, which may be fewer than the allocation's."""
    return int(_first_env_value("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or 1)


def _is_in_pty_shell() -> bool:
    """Returns whether this command was typed into a shell that `srun --pty` started.

    `srun -n8 --pty bash` is a step of eight tasks, but a command typed there runs only once. Steps
    started from that shell inherit its SLURM_PTY_PORT, but not its terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def _under_slurm(trainer: TrainerConfig) -> LocalRanks:
    """Reads this process's rank and the master address from SLURM's variables."""
    tasks, rank = _count_slurm_tasks(), int(os.environ["SLURM_PROCID"])
    nodes = int(_first_env_value("SLURM_STEP_NUM_NODES", "SLURM_NNODES") or trainer.num_nodes)
    fix = f"--nodes={trainer.num_nodes} --ntasks-per-node={trainer.devices}"
    if "SUBMITIT_EXECUTOR" in os.environ:
        fix = f"hydra.launcher.nodes={trainer.num_nodes} "
        fix += f"hydra.launcher.tasks_per_node={trainer.devices}"
    _check_task_count(trainer, "SLURM", tasks, nodes, fix)
    per_node = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")  # such as 8(x2), or 15,1
    if len(set(re.sub(r"\(x\d+\)", "", per_node).split(","))) > 1:
        raise UserError(
            f"SLURM spread the tasks unevenly over the nodes ({per_node}), but each node needs "
            f"trainer.devices={trainer.devices}. Use {fix}."
        )
    ranks = {rank: int(os.environ.get("SLURM_LOCALID", rank % trainer.devices))}
    hosts = _first_env_value("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    address = os.environ.get("MASTER_ADDR") or (LOOPBACK if nodes == 1 else first_host(hosts))
    if not address:
        raise UserError("SLURM gave no list of nodes. Set MASTER_ADDR to the first node's name.")
    port = _master_port(os.environ.get("SLURM_JOB_ID", "0"), os.environ.get("SLURM_STEP_ID") or "0")
    return LocalRanks("slurm", ranks, (address, port))


def first_host(hosts: str) -> str:
    """Returns the first host of a SLURM node list, such as `gpu07` for `gpu[07-09,12],big1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]


def _first_env_value(*names: str) -> str:
    """Returns the value of the first of these environment variables that is not empty."""
    return next((os.environ[name] for name in names if os.environ.get(name)), "")


def _master_port(job: str, step: str = "0") -> str:
    """Returns a port that all of a step's tasks agree on, and that other steps rarely pick."""
    return os.environ.get("MASTER_PORT") or str(15000 + (int(job) + 1009 * int(step)) % 10000)


def _check_task_count(
    trainer: TrainerConfig, starter: str, tasks: int, nodes: int, fix: str
) -> None:
    """Raises a `UserError` unless `starter` started one task per rank, on the right nodes."""
    if (tasks, nodes) != (trainer.world_size, trainer.num_nodes):
        raise UserError(
            f"{starter} started {tasks} task(s) on {nodes} node(s), but trainer.devices="
            f"{trainer.devices} x trainer.num_nodes={trainer.num_nodes} needs one for each of "
            f"{trainer.world_size} rank(s). Use {fix}, or change those two keys."
        )


def count_gpus() -> int:
    """Returns the number of GPUs that this node's ranks can use.

    It asks nvidia-smi, because asking torch is slow and makes CUDA unusable in forked processes.
    """
    if importlib.metadata.version("torch").endswith("+cpu"):
        return 0
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return 0
    if _is_slurm_task() and (allocated := os.environ.get("SLURM_GPUS_ON_NODE")):
        return int(allocated)  # a task may only see its own GPU
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return sum(line.startswith("GPU ") for line in listing.stdout.splitlines())
    return sum(name.strip() not in ("", "-1") for name in visible.split(","))


def threads_per_rank(trainer: TrainerConfig) -> int:
    """Returns each rank's number of CPU threads: OMP_NUM_THREADS, or its share of the cores."""
    if (requested := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return max(1, int(requested))
    import psutil

    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    if allocated := os.environ.get("SLURM_CPUS_PER_TASK"):
        if _is_slurm_task():
            return min(cores, int(allocated))
        if os.environ.get("SLURM_NTASKS") == "1":  # the only task, whose ranks share its cores
            cores = min(cores, int(allocated))
    return max(1, cores // trainer.devices)
