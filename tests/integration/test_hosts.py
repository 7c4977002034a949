"""Multi-node training over a real network, started by hand and by torchrun."""

import time

import pytest

from nemo_vlm.checkpoint.tensors import Reader
from tests.integration.faults import inject
from tests.integration.hosts import PROGRAMS, REPOSITORY, two_hosts
from tests.support.runs import Run, inject_fault

TIMEOUT = 20  # seconds
TWO_NODES = ("trainer.num_nodes=2", f"strategy.timeout_minutes={TIMEOUT / 60}")


@pytest.fixture
def hosts(require, tmp_path):
    require(*PROGRAMS)
    with two_hosts(tmp_path) as hosts:
        yield hosts


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    """The outcome of two ranks on one machine, which two hosts must match bit for bit."""
    run = Run(tmp_path_factory.mktemp("two"), devices=2)
    run.finish()
    return run.outcome()


def start(hosts, run, *overrides, master="node0"):
    """Starts the README's multi-node command on each host."""
    variables = {"MASTER_ADDR": master, "MASTER_PORT": 29500}
    line = ["nemo-vlm-train", *run.arguments(*TWO_NODES, *overrides)]
    return [host.start(*line, env=variables | {"NODE_RANK": n}) for n, host in enumerate(hosts)]


def finish(nodes):
    """Asserts that every node succeeds, and returns the first one's output."""
    results = [node.wait() for node in nodes]
    assert not any(result.code for result in results), [result.err for result in results]
    return results[0].out + results[0].err


def assert_fails(node, message, timeout=300):
    result = node.wait(timeout)
    assert result.code == 1 and message in result.err and "Traceback" not in result.err, result.err


def first_gradients(run):
    """Returns Adam's first moments after one step, which are proportional to the gradients."""
    reader = Reader(run.checkpoint(1))
    return {name: reader.read(name) for name in reader.shapes if ".exp_avg." in name}


def test_two_hosts_compute_the_gradients_of_one_process(hosts, tmp_path):
    keep_all = ("checkpoint.every_n_steps=1", "checkpoint.keep_last=9")
    one = Run(tmp_path / "one", *keep_all, dropout=False)
    one.finish()
    four = Run(tmp_path / "four", *keep_all, devices=2, dropout=False)
    assert "4 processes" in finish(start(hosts, four, "strategy.use_distributed_optimizer=true"))
    expected, gradients = first_gradients(one), first_gradients(four)
    assert expected and gradients.keys() == expected.keys()
    for name, gradient in gradients.items():
        assert (gradient - expected[name]).norm() <= 1e-4 * expected[name].norm(), name
    for metric in ("train/loss", "train/grad_norm"):
        assert four.column(metric) == pytest.approx(one.column(metric), rel=1e-4)


@pytest.mark.parametrize(
    ("moment", "rank", "background", "saved_step"),
    [("step", 1, False, 2), ("writing", 1, True, 2), ("before the rename", 0, False, 4)],
)
def test_a_cut_link_stops_both_hosts_and_loses_nothing(
    hosts, tmp_path, uninterrupted, moment, rank, background, saved_step
):
    run, flag = Run(tmp_path, f"checkpoint.background={background}"), tmp_path / "paused"
    place = {"step": 4, "rank": rank, "flag": flag}
    pause = inject("PauseInSave", moment=moment, **place)
    nodes = start(hosts, run, inject_fault("Pause", **place) if moment == "step" else pause)
    nodes[0].wait_until(flag.exists)
    hosts[1].ip("link set cluster0 down")
    deadline = time.monotonic() + TIMEOUT
    if not background:  # a background writer stays paused, and leaves half a checkpoint
        flag.unlink()
    for node in nodes:
        assert_fails(node, "lost its connection to another node", deadline - time.monotonic())
    assert (".step-4.partial" in run.checkpoints) == background

    hosts[1].ip("link set cluster0 up")
    output = finish(start(hosts, run))
    assert f"Resuming after step {saved_step}." in output and "damaged" not in output
    assert run.outcome() == uninterrupted and ".step-4.partial" not in run.checkpoints


def test_torchrun_nodes_wait_for_a_save_that_outlasts_the_timeout(hosts, tmp_path, uninterrupted):
    flag = tmp_path / "paused"
    pause = inject("PauseInSave", step=4, rank=0, moment="before the rename", flag=flag)
    run = Run(tmp_path, *TWO_NODES, pause)
    nodes = []
    for rank, host in enumerate(hosts):
        line = ["torchrun", "--nnodes=2", f"--node-rank={rank}", "--master-addr=node0", "train.py"]
        ignored = [f"run_dir={tmp_path / 'ignored'}"] * rank
        nodes.append(host.start(*line, *run.arguments(*ignored), cwd=REPOSITORY))
    nodes[0].wait_until(flag.exists)
    time.sleep(TIMEOUT + 2)
    flag.unlink()
    finish(nodes)
    assert run.outcome() == uninterrupted and not (tmp_path / "ignored").exists()


def test_a_run_folder_that_is_not_shared_is_an_error(hosts, tmp_path):
    for node in start(hosts, Run(tmp_path), f"run_dir={tmp_path / 'local/run'}"):
        assert_fails(node, "on node1 is not the folder that the first node sees")
    assert "run" not in hosts[0].run("ls", tmp_path / "local").split()


def test_a_port_that_is_in_use_is_explained(hosts, tmp_path):
    code = "import signal, socket; print(s := socket.create_server(('', 29500))); signal.pause()"
    server = hosts[0].start("python", "-uc", code)
    server.wait_until(lambda: server.out)
    assert_fails(start(hosts[:1], Run(tmp_path))[0], "Port 29500 is in use")


def test_a_misspelt_master_is_reported_while_the_ranks_keep_trying(hosts, tmp_path):
    node = start(hosts, Run(tmp_path), master="nod0")[1]
    node.wait_until(lambda: "The host name nod0 is unknown here" in node.err)
