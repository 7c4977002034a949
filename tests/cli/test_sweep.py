import json
import os
import re
import sys

import pytest
import yaml

from nemo_vlm.config.files import CONF
from tests.support import sweep_job
from tests.support.commands import RunningCommand, read_metrics, run_command

pytestmark = pytest.mark.slow

LOCAL, SLURM = "hydra/launcher=submitit_local", "hydra/launcher=submitit_slurm"
PATHS = os.pathsep.join([str(CONF.parent), *sys.path])  # for submitit's tasks
OPTUNA = ("hydra/sweeper=optuna", "data.val_fraction=0.1")


def sweep(folder, *overrides, **env):
    """Runs a sweep, and returns its result and the configs recorded in each run folder."""
    env |= {"PYTHONPATH": PATHS, "WANDB_RUN_GROUP": None, "WANDB_NAME": None}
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


def test_an_experiment_file_can_define_the_sweep(tmp_path):
    (tmp_path / "mine.yaml").write_text("hydra: {sweeper: {params: {seed: 'range(1,3)'}}}")
    _, jobs = sweep(tmp_path, "experiment=mine.yaml")
    assert [config["seed"] for (config,) in jobs.values()] == [1, 2]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("optim.lr=1e-3,-1", "optim.lr must be at least 0"),
        ("peft=none,lroa", "Did you mean peft=lora?"),
        ("optim.lr=interval(0,1)", "does not support sweep type"),
        ("seed=1,2 optimized_metric=val/loss", "hydra/sweeper=optuna"),
        (f"{LOCAL} trainer.devices=1,2", "trainer.devices cannot be swept"),
        (f"{SLURM} trainer.devices=2 hydra.launcher.tasks_per_node=1", "contradicts trainer.dev"),
    ],
)
def test_a_mistake_in_one_job_prevents_all_jobs_from_starting(tmp_path, overrides, expected):
    result, _ = sweep(tmp_path, *overrides.split())
    assert result.code == 1
    assert expected in result.err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("seed", "code", "jobs_run"), [(sweep_job.FAILS, 1, 2), (sweep_job.IS_STOPPED, 143, 1)]
)
def test_a_sweep_continues_after_a_failure_but_not_after_a_signal(tmp_path, seed, code, jobs_run):
    result, jobs = sweep(tmp_path, f"seed={seed},1")
    assert (result.code, len(jobs)) == (code, jobs_run)
    assert "Traceback" not in result.err


def best(folder):
    return yaml.safe_load((folder / "optimization_results.yaml").read_text())


@pytest.mark.exhaustive
def test_optuna_minimises_the_last_validation_loss_and_never_reuses_a_folder(tmp_path):
    search = (*OPTUNA, "run_dir=s", "optim.lr=tag(log,interval(1e-5,1e-1))", "data.prompt=a, ${b}")
    result, jobs = sweep(tmp_path, *search, "hydra.sweeper.n_trials=3")
    assert result.code == 0, result.err
    rates = [config["optim"]["lr"] for (config,) in jobs.values()]
    assert len(set(rates)) == 3
    results = best(tmp_path / "s")
    assert results["best_value"] == results["best_params"]["++optim.lr"] == min(rates)
    for (config,), rate in zip(jobs.values(), rates, strict=True):
        assert (config["logger"]["name"], config["data"]["prompt"]) == (
            f"optim.lr={rate}",
            "a, ${b}",
        )
    _, jobs = sweep(tmp_path, *search, "hydra.sweeper.n_trials=1")
    assert {job.name: len(starts) for job, starts in jobs.items()} == dict.fromkeys("0123", 1)


def test_an_experiment_file_can_define_a_search_that_survives_a_failure(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "defaults: [{override /hydra/sweeper: optuna}, {override /hydra/sweeper/sampler: grid}]\n"
        "optimized_metric: score\n"
        "data: {val_fraction: 0.1}\n"
        "hydra: {sweeper: {direction: maximize, max_failure_rate: 1, n_jobs: 1,\n"
        f"  params: {{seed: '2,{sweep_job.FAILS},1'}}}}}}"
    )
    result, jobs = sweep(tmp_path, "experiment=mine.yaml", "run_dir=s")
    assert (result.code, len(jobs)) == (0, 3), result.err
    assert best(tmp_path / "s")["best_params"] == {"++seed": 1}


def test_a_grid_search_reports_the_best_job_even_if_the_last_one_fails(tmp_path):
    grid = ("hydra/sweeper/sampler=grid", "hydra.sweeper.max_failure_rate=1", "optim.lr=0.1,0.2")
    result, jobs = sweep(tmp_path, *OPTUNA, *grid, f"seed={sweep_job.FAILS_SECOND}", "run_dir=s")
    assert (result.code, len(jobs)) == (0, 2), result.err
    assert best(tmp_path / "s")["best_value"] == jobs[tmp_path / "s/0"][0]["optim"]["lr"]


@pytest.mark.parametrize(
    ("override", "code", "expected"),
    [
        (
            "optimized_metric=val/los",
            1,
            "logged no val/los. Set optimized_metric to one of val/loss",
        ),
        (f"seed={sweep_job.FAILS}", 1, "raise hydra.sweeper.max_failure_rate"),
        (f"seed={sweep_job.IS_STOPPED}", 143, "stopped"),
    ],
)
def test_a_search_stops_after_a_missing_metric_a_failure_or_a_signal(
    tmp_path, override, code, expected
):
    search = (*OPTUNA, "hydra.sweeper.n_jobs=1", "optim.lr=interval(0,1)")
    result, jobs = sweep(tmp_path, *search, override)
    assert (result.code, len(jobs)) == (code, 1)
    assert expected in result.err and "Traceback" not in result.err


@pytest.mark.exhaustive
def test_optuna_searches_real_runs(tmp_path):
    search = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "optim.lr=interval(1e-4,1e-2)")
    result = run_command("train", "-m", "experiment=debug", *search, f"run_dir={tmp_path}")
    assert result.code == 0, result.err
    losses = {read_metrics(tmp_path / job)[-1]["val/loss"] for job in "01"}
    assert len(losses) == 2 and best(tmp_path)["best_value"] == min(losses)


@pytest.mark.exhaustive
def test_submitit_runs_a_task_for_each_rank_and_passes_on_a_failure(tmp_path):
    result, jobs = sweep(tmp_path, LOCAL, "trainer.devices=2", f"seed=1,{sweep_job.FAILS}")
    assert result.code == 1, result.err
    assert "seed=13, FAILED" in result.err
    assert [sorted(task["task"] for task in tasks) for tasks in jobs.values()] == [["0", "1"]] * 2


def test_a_requeued_job_comes_back_to_its_folder(tmp_path):
    result, jobs = sweep(tmp_path, LOCAL, f"seed={sweep_job.IS_REQUEUED}")
    assert result.code == 0, result.err
    ((before, after),) = jobs.values()
    assert before == after


@pytest.mark.parametrize(
    ("asked", "cpus"),
    [((), 8), (("hydra.launcher.cpus_per_task=3",), 3), (("hydra.launcher.cpus_per_gpu=3",), None)],
)
def test_the_sbatch_script_requests_one_task_per_rank(tmp_path, asked, cpus):
    """The fake sbatch saves the script that it receives, and then fails."""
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
    cpu_counts = re.findall(r"(?:--cpus-per-task|export SRUN_CPUS_PER_TASK)=(\d+)", script)
    assert cpu_counts == ([str(cpus)] * 2 if cpus else [])


@pytest.mark.exhaustive
@pytest.mark.parametrize("launcher", ["hydra/launcher=basic", LOCAL])
def test_a_sweep_trains_with_two_processes_a_job(tmp_path, launcher):
    seeds = "0,1" if launcher != LOCAL else "0"  # each of submitit's tasks imports torch anew
    result = run_command(
        "train",
        *("--multirun", launcher, "experiment=debug", "trainer.devices=2", f"seed={seeds}"),
        f"run_dir={tmp_path}",
        env={"PYTHONPATH": PATHS},
    )
    assert result.code == 0, result.err
    runs = [read_metrics(tmp_path / seed) for seed in seeds.split(",")]
    assert {rows[-1]["step"] for rows in runs} == {3}
    assert len({rows[0]["train/loss"] for rows in runs}) == len(runs)
