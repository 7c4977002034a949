"""A real SLURM cluster on two hosts. Each claims to have eight GPUs and 64 CPUs."""

import contextlib
import os
import re

from tests.integration import hosts

PROGRAMS = (*hosts.PROGRAMS, "munged", "slurmctld", "slurmd", "sbatch")

SLURM_CONF = """
ClusterName=test
SlurmctldHost=node0({node0})
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir=/run/slurmd
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
MailProg=/bin/true
# A requeued job waits until its credential has expired, by default for two minutes.
AuthInfo=cred_expire=10
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
NodeName=node0 NodeAddr={node0} CPUs=64 Gres=gpu:8
NodeName=node1 NodeAddr={node1} CPUs=64 Gres=gpu:8
PartitionName=gpu Nodes=ALL Default=YES PriorityTier=1 GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2
"""

MUNGED = ("munged", "--force", "--log-file=/run/munge/log", "--seed-file=/run/munge/seed")


class Slurm:
    """Runs SLURM's commands on the first node."""

    def __init__(self, host, folder):
        self.start, self.run, self.folder = host.start, host.run, folder
        self.path = host.environment["PATH"]

    def show(self, job):
        """Returns the fields that `scontrol show job` prints."""
        return dict(re.findall(r"(\S+?)=(\S*)", self.run("scontrol", "show", "job", job)))

    def wait_until(self, condition):
        hosts.wait_until(condition, self.logs)

    def wait_for(self, job):
        """Waits until a job has left the queue for good, and returns its state and its restarts."""
        self.wait_until(lambda: not self.run("squeue", "--noheader", f"--jobs={job}"))
        fields = self.show(job)
        return fields["JobState"], int(fields["Restarts"])

    def logs(self):
        files = sorted(self.folder.glob("*.log"))
        return "\n".join(f"{file.name}:\n{file.read_text()[-3000:]}" for file in files)


@contextlib.contextmanager
def two_node_cluster(folder):
    """Starts the daemons, and yields a `Slurm` once both nodes are idle."""
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder, **hosts.ADDRESSES))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-7] Flags=no_gpu_env\n")
    for number in range(8):
        (folder / f"gpu{number}").touch()
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    with hosts.two_hosts(folder) as nodes:
        for node in nodes:
            node.environment["SLURM_CONF"] = folder / "slurm.conf"
            node.run("mkdir", "/run/munge")
            node.run(*MUNGED, f"--key-file={folder}/munge.key")
        nodes[0].run("slurmctld")
        for node in nodes:
            node.run("slurmd")
        slurm = Slurm(nodes[0], folder)
        states = ("sinfo", "--noheader", "--partition=gpu", "--format=%D %T")
        slurm.wait_until(lambda: slurm.run(*states) == "2 idle\n")
        yield slurm
