"""Two hosts on one machine, joined by a veth pair. They can reach nothing but each other.

Each has its own network, host name, processes, `/run` and temporary folder. The rest of the file
system is shared, as on a cluster.
"""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

from tests.support.commands import RunningCommand

REPOSITORY = Path(__file__).parents[2]
PROGRAMS = ("ip", "unshare", "nsenter", "setpriv")
ADDRESSES = {"node0": "203.0.113.1", "node1": "203.0.113.2"}
NAMESPACES = ("--net", "--uts", "--mount")

# The host's first process. It reaps orphans, and every other process ends when it does.
INIT = """
hostname "$1"
mount --bind "$1/hosts" /etc/hosts
mount --bind "$1/nsswitch.conf" /etc/nsswitch.conf
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs local
ip link set lo up
echo up
exec env --ignore-signal=CHLD sleep infinity
"""


class Host:
    """A set of namespaces, in which commands run with this Python's programs on their PATH."""

    def __init__(self, name, folder):
        self.name, self.folder = name, folder
        self.environment = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": REPOSITORY,
            "TMPDIR": folder / "local",
            "GLOO_SOCKET_IFNAME": None,
        }
        (folder / "local").mkdir(exist_ok=True)
        (folder / name).mkdir()
        # As on Debian and Ubuntu, a host's own name resolves to a loopback address.
        names = {"localhost": "127.0.0.1", **ADDRESSES, name: "127.0.1.1"}
        (folder / name / "hosts").write_text("".join(f"{names[n]} {n}\n" for n in names))
        (folder / name / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        unshare = ["unshare", *NAMESPACES, "--pid", "--mount-proc", "--kill-child"]
        line = ["setpriv", "--pdeathsig=KILL", *unshare, "sh", "-ec", INIT, "init", name]
        self.process = subprocess.Popen(line, cwd=folder, stdout=subprocess.PIPE)
        assert self.process.stdout.readline() == b"up\n", f"{name} did not start"

    def start(self, *words, cwd=None, env=None):
        """Starts a command on this host, and returns it as a `RunningCommand`."""
        pid, cwd = self.process.pid, cwd or self.folder
        line = ["nsenter", f"--target={pid}", *NAMESPACES, f"--pid=/proc/{pid}/ns/pid_for_children"]
        line += ["env", f"--chdir={cwd}", *map(str, words)]
        environment = self.environment | (env or {})
        return RunningCommand(lambda: os.execvp(line[0], line), [], cwd, environment)

    def run(self, *words, **options):
        """Runs a command that must succeed, and returns its output."""
        result = self.start(*words, **options).wait()
        assert result.code == 0, result.out + result.err
        return result.out

    def ip(self, arguments):
        self.run("ip", *arguments.split())

    def power_off(self):
        self.process.kill()
        self.process.communicate()


@contextlib.contextmanager
def two_hosts(folder):
    """Yields node0 and node1, whose `cluster0` interfaces are joined.

    Their default routes are on another interface, `office0`, which leads nowhere.
    """
    with contextlib.ExitStack() as stack:
        hosts = []
        for name in ADDRESSES:
            hosts.append(Host(name, folder))
            stack.callback(hosts[-1].power_off)
        first, second = (host.process.pid for host in hosts)
        pair = f"link add cluster0 netns {first} type veth peer name cluster0 netns {second}"
        subprocess.run(["nsenter", f"--target={first}", "--net", "ip", *pair.split()], check=True)
        for number, host in enumerate(hosts, start=1):
            host.ip("link add office0 type veth peer name wall0")
            host.ip(f"address add 198.51.100.{number}/32 dev office0")
            host.ip(f"address add {ADDRESSES[host.name]}/24 dev cluster0")
            for interface in ("office0", "wall0", "cluster0"):
                host.ip(f"link set {interface} up")
            host.ip("route add default dev office0")
        yield hosts


def wait_until(condition, describe, timeout=300):
    """Waits until `condition()` is true. After `timeout` seconds it fails with `describe()`."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, describe()
        time.sleep(0.2)
