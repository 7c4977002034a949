import json
import os
import re

import pytest

from nemo_vlm.config.files import CONF
from tests.support import sweep_job
from tests.support.commands import RunningCommand, read_metrics, run_command

LOCAL, SLURM = "hydra/launcher=submitit_local", "hydra/launcher=submitit_slurm"


def sweep(folder, *overrides, **env):
    """The result, and what each job recorded, by its run folder."""
    env |= {"PYTHONPATH": CONF.parent, "WANDB_RUN_GROUP": None, "WANDB_NAME": None}
    result = RunningCommand(sweep_job.main, ["--multirun", *overrides], folder, env).wait()
    records = sorted(folder.rglob("jobs.jsonl"))
    return result, {f.parent: list(map(json.loads, f.read_text().splitlines())) for f in records}


def test_each_job_has_its_own_folder_in_one_group(tmp_path):
    prompt = "What's this, exactly? ${x}"
    result, jobs = sweep(tmp_path, "optim.lr=1e-3,2e-3", "peft=none,lora", f"data.prompt={prompt}")
    assert result.code == 0, result.err
    (folder,) = (tmp_path / "runs").iterdir()
    assert sorted(tmp_path.rglob("*")) == sorted(
        [tmp_path / "runs", folder, *jobs, *(job / "jobs.jsonl" for job in jobs)]
    )
    configs = [config for (config,) in jobs.values()]
    assert [config["run_dir"] for config in configs] == [str(folder / n) for n in "0123"]
    assert [(config["optim"]["lr"], bool(config["peft"])) for config in configs] == [
        (lr, lora) for lr in (1e-3, 2e-3) for lora in (False, True)
    ]
    assert {(c["logger"]["group"], c["data"]["prompt"]) for c in configs} == {(folder.name, prompt)}
    assert configs[1]["logger"]["name"] == "optim.lr=0.001 peft=lora"


def test_paths_and_text_can_be_swept(tmp_path):
    for name in ("a, 1.jsonl", "b.jsonl"):
        (tmp_path / name).touch()
    result, jobs = sweep(
        tmp_path,
        *("run_dir=my, sweep", "data.train=a, 1.jsonl,b.jsonl", "data.val=a, 1.jsonl"),
        "data.system=choice('Yes, sir','${no}')",
    )
    assert result.code == 0, result.err
    assert list(jobs) == [tmp_path / "my, sweep" / n for n in "0123"]
    assert [(c["data"]["train"][0]["path"], c["data"]["system"]) for (c,) in jobs.values()] == [
        (str(tmp_path / name), system)
        for name in ("a, 1.jsonl", "b.jsonl")
        for system in ("Yes, sir", "${no}")
    ]


def test_an_experiment_can_hold_the_sweep(tmp_path):
    (tmp_path / "mine.yaml").write_text("hydra: {sweeper: {params: {seed: 'range(1,3)'}}}")
    _, jobs = sweep(tmp_path, "experiment=mine.yaml")
    assert [config["seed"] for (config,) in jobs.values()] == [1, 2]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("optim.lr=1e-3,-1", "optim.lr must be at least 0"),
        (f"{LOCAL} trainer.devices=1,2", "trainer.devices cannot be swept"),
        (f"{SLURM} trainer.devices=2 hydra.launcher.tasks_per_node=1", "contradicts trainer.dev"),
    ],
)
def test_a_mistake_in_any_job_starts_none(tmp_path, overrides, expected):
    result, _ = sweep(tmp_path, *overrides.split())
    assert result.code == 1
    assert expected in result.err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("seed", "code", "jobs_run"), [(sweep_job.FAILS, 1, 2), (sweep_job.IS_STOPPED, 143, 1)]
)
def test_a_failure_spares_the_other_jobs_and_a_signal_does_not(tmp_path, seed, code, jobs_run):
    result, jobs = sweep(tmp_path, f"seed={seed},1")
    assert (result.code, len(jobs)) == (code, jobs_run)
    assert "Traceback" not in result.err


@pytest.mark.slow
def test_submitit_runs_a_task_for_each_rank_and_passes_on_a_failure(tmp_path):
    result, jobs = sweep(tmp_path, LOCAL, "trainer.devices=2", f"seed=1,{sweep_job.FAILS}")
    assert result.code == 1, result.err
    assert "seed=13, FAILED" in result.err
    assert [sorted(task["task"] for task in tasks) for tasks in jobs.values()] == [["0", "1"]] * 2


@pytest.mark.slow
def test_a_requeued_job_comes_back_to_its_folder(tmp_path):
    result, jobs = sweep(tmp_path, LOCAL, f"seed={sweep_job.IS_REQUEUED}")
    assert result.code == 0, result.err
    ((before, after),) = jobs.values()
    assert before == after


@pytest.mark.parametrize(
    ("asked", "cpus"),
    [((), 8), (("hydra.launcher.cpus_per_task=3",), 3), (("hydra.launcher.cpus_per_gpu=3",), None)],
)
def test_slurm_is_asked_for_a_task_for_each_rank(tmp_path, asked, cpus):
    """The sbatch here keeps the script that it is given, and refuses it."""
    tools = tmp_path / "bin"
    tools.mkdir()
    for name in ("sbatch", "srun"):
        (tools / name).write_text(f'#!/bin/sh\ncp "$1" {tmp_path}/script\nexit 1\n')
        (tools / name).chmod(0o755)
    result, _ = sweep(
        tmp_path,
        *(SLURM, "trainer.devices=4", "trainer.num_nodes=2", "hydra.launcher.gpus_per_node=4"),
        *asked,
        PATH=f"{tools}:{os.environ['PATH']}",
    )
    assert result.code == 1
    assert "Traceback" not in result.err
    script = (tmp_path / "script").read_text()
    for option in ("--ntasks-per-node=4", "--nodes=2", "--gpus-per-node=4"):
        assert f"#SBATCH {option}\n" in script
    found = re.findall(r"(?:--cpus-per-task|export SRUN_CPUS_PER_TASK)=(\d+)", script)
    assert found == ([str(cpus)] * 2 if cpus else [])


@pytest.mark.exhaustive
@pytest.mark.parametrize("launcher", ["hydra/launcher=basic", LOCAL])
def test_a_sweep_trains_with_two_processes_a_job(tmp_path, launcher):
    seeds = "0,1" if launcher != LOCAL else "0"  # each of submitit's tasks imports torch anew
    result = run_command(
        "train",
        *("--multirun", launcher, "experiment=debug", "trainer.devices=2", f"seed={seeds}"),
        f"run_dir={tmp_path}",
        env={"PYTHONPATH": CONF.parent},
    )
    assert result.code == 0, result.err
    runs = [read_metrics(tmp_path / seed) for seed in seeds.split(",")]
    assert {rows[-1]["step"] for rows in runs} == {3}
    assert len({rows[0]["train/loss"] for rows in runs}) == len(runs)
