"""A user-built Trainer and `nemo_vlm.train` give the same results as `nemo-vlm-train`."""

import csv
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from PIL import Image

import nemo_vlm
from nemo_vlm import MegatronStrategy, UserError, VLMDataModule, VLMModule
from nemo_vlm.objectives import SFT
from tests.support.commands import RunningCommand
from tests.support.ranks import run_ranks
from tests.support.runs import STEPS, Run, digests, wait_for_command

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
TENSOR_PARALLEL = "strategy.tensor_model_parallel_size=2"
BF16 = {"precision": "bf16-mixed"}


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    """A finished `nemo-vlm-train` run on one process, with dropout."""
    run = Run(tmp_path_factory.mktemp("command"))
    run.finish()
    return run


def in_a_fork(function):
    """Runs `function` in a fork, as the test process must never join a process group."""
    result = wait_for_command(RunningCommand(function, []))
    assert result.code == 0, result.out + result.err


def python(folder, *arguments, source=None):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    environment["OMP_WAIT_POLICY"] = "passive"  # spinning threads would starve the other tests
    result = subprocess.run(
        [sys.executable, *arguments],
        input=source,
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def logged(folder, name):
    with Path(folder, "metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row.get(name)]


def reported(run, name):
    return [value for value in run.column(name) if value is not None]


def as_float32(values):
    """Rounds values to float32, in which Lightning logs."""
    return torch.tensor(values).tolist()


def make_trainer(folder, **arguments):
    logger = CSVLogger(folder, name="", version="")
    return L.Trainer(
        **{"strategy": MegatronStrategy(), "logger": logger, "log_every_n_steps": 1} | arguments
    )


def records(run, split):
    lines = (run.data / f"{split}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def with_pil_images(run, split):
    return [
        record | {"image": Image.open(run.data / record["image"])} for record in records(run, split)
    ]


@pytest.mark.exhaustive
def test_the_example_script_matches_the_cli_on_two_processes(tmp_path):
    run = Run(tmp_path, TENSOR_PARALLEL, devices=2)
    run.finish()
    settings = Run(tmp_path).arguments(f"run_dir={tmp_path / 'script'}")
    out = python(tmp_path, ROOT / "examples/lightning_script.py", *settings)
    for name in ("train/loss", "train/grad_norm", "train/lr"):
        assert logged(tmp_path / "script", name) == as_float32(reported(run, name))
    scores = reported(run, "val/loss")
    assert logged(tmp_path / "script", "val/loss") == as_float32([*scores, min(scores)])
    assert len(logged(tmp_path / "script", "train/perplexity")) == STEPS
    assert out.count("To ask it something") == 1


def test_model_checkpoint_matches_the_cli_and_can_be_resumed_and_loaded(tmp_path, command):
    def script():
        config = nemo_vlm.load_config(*command.arguments())
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
        trainer = make_trainer(tmp_path / "whole", callbacks=[saver])
        trainer.fit(VLMModule(config), VLMDataModule(config))
        assert digests(tmp_path / f"step={STEPS}.ckpt") == command.outcome()[1]

        for step in (3, 4):  # at an epoch's end, and inside one
            trainer = make_trainer(tmp_path / f"from-{step}")
            checkpoint = tmp_path / f"step={step}.ckpt"
            trainer.fit(VLMModule(config), VLMDataModule(config), ckpt_path=checkpoint)
            trainer.save_checkpoint(tmp_path / "resumed")
            assert digests(tmp_path / "resumed") == command.outcome()[1]

        other = VLMDataModule(config, train=with_pil_images(command, "train")[1:])
        with pytest.raises(UserError, match="training data"):
            make_trainer(tmp_path).fit(VLMModule(config), other, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "weights", weights_only=True)
        assert not any(name.startswith("optimizer") for name in digests(tmp_path / "weights"))
        question = {"prompt": "Which?", "image": command.data / "val-0.png", "max_new_tokens": 4}
        answers = {nemo_vlm.load(p).ask(**question) for p in (tmp_path / "weights", command.path)}
        assert len(answers) == 1

    in_a_fork(script)


@pytest.mark.parametrize("kind", ["paths", "pictures", "dataset"])
def test_in_memory_records_train_like_their_files(tmp_path, command, kind):
    datasets = pytest.importorskip("datasets") if kind == "dataset" else None

    def in_memory(split):
        values = (records if kind == "paths" else with_pil_images)(command, split)
        if datasets:  # reversed twice, so that its order is not the stored one
            return datasets.Dataset.from_list(values[::-1]).select(range(len(values))[::-1])
        return values

    def script():
        os.chdir(command.data)
        config = nemo_vlm.load_config(*command.arguments("data.train=val.jsonl", "data.val=null"))
        data = VLMDataModule(config, train=in_memory("train"), val=in_memory("val"))
        make_trainer(tmp_path, enable_checkpointing=False).fit(VLMModule(config), data)
        for name in ("train/loss", "val/loss"):
            assert logged(tmp_path, name) == as_float32(reported(command, name))

    in_a_fork(script)


class Counting(VLMModule):
    def on_train_start(self):
        """A hook such as this needs no super()."""

    def training_step(self, batch, batch_idx):
        self.log("index", float(batch_idx), on_step=False, on_epoch=True)
        return {"loss": super().training_step(batch, batch_idx)}


def test_trainer_arguments_apply_and_a_module_can_be_fitted_again(tmp_path):
    def script():
        run = Run(tmp_path, "trainer.val_check_interval=null", "optim.schedule=linear")
        config = nemo_vlm.load_config(*run.arguments())
        module, data = Counting(config), VLMDataModule(config)
        monitor = LearningRateMonitor("step")
        trainer = make_trainer(tmp_path / "a", max_epochs=2, max_steps=99, callbacks=[monitor])
        trainer.fit(module, data)
        rates = [3e-3 * share for share in (0.5, 1, 1, 0.75, 0.5, 0.25)]
        assert logged(tmp_path / "a", "train/lr") == pytest.approx(rates)
        assert next(iter(monitor.lrs.values())) == pytest.approx(rates)
        assert logged(tmp_path / "a", "index") == pytest.approx([(4 * 1 + 2 * 2) / 10] * 2)
        scores = logged(tmp_path / "a", "val/loss")
        assert len(scores) == 2
        assert trainer.validate(module, data)[0]["val/loss"] == scores[-1]

        make_trainer(tmp_path / "b", max_steps=3, val_check_interval=2).fit(module, data)
        first, second = (logged(tmp_path / name, "train/loss") for name in "ab")
        assert len(second) == 3 and second[0] < first[0] - 0.5
        more = logged(tmp_path / "b", "val/loss")
        assert len(more) == 2 and more[-1] < scores[-1]

        config = nemo_vlm.load_config(*run.arguments("data.val=null", "data.num_workers=1"))
        for name, arguments in {"c": {"fast_dev_run": 2}, "d": {"max_steps": 2}}.items():
            half, trainer = VLMModule(config), make_trainer(tmp_path / name, **arguments, **BF16)
            trainer.fit(half, VLMDataModule(config))
            assert half.model.dtype == torch.bfloat16 and half.optimizer.updates == 2
        assert Path(trainer.checkpoint_callback.best_model_path).is_dir()

    in_a_fork(script)


@pytest.mark.exhaustive
def test_launched_ranks_validate_and_fit_twice_like_one_process(tmp_path):
    run = Run(tmp_path, dropout=False)

    def scores(devices, **layout):
        def script(_):
            config = nemo_vlm.load_config(*run.arguments())
            module, data, values = VLMModule(config), VLMDataModule(config), []
            for call in ("validate", "fit", "fit"):
                strategy = MegatronStrategy(**layout)
                arguments = {"devices": devices, "max_steps": 2, "enable_checkpointing": False}
                trainer = make_trainer(tmp_path, strategy=strategy, logger=False, **arguments)
                getattr(trainer, call)(module, datamodule=data)
                values.append(float(trainer.callback_metrics["val/loss"]))
            if devices > 1:
                rank_records = with_pil_images(run, "train")[trainer.global_rank :: 2]
                with pytest.raises(UserError, match="different records"):
                    trainer.fit(module, VLMDataModule(config, train=rank_records))
            return values

        started = nemo_vlm.load_config(*run.arguments(f"trainer.devices={devices}"))
        return run_ranks(started, script)[0]

    alone = scores(1)
    assert alone[0] > alone[1] > alone[2]
    assert scores(2, use_distributed_optimizer=True) == pytest.approx(alone, rel=1e-5)
    assert scores(2, pipeline_model_parallel_size=2) == pytest.approx(alone, rel=1e-5)


def test_validating_a_checkpoint_leaves_nothing_of_the_earlier_weights(tmp_path):
    def script():
        arguments = Run(tmp_path, "trainer.max_steps=2", "trainer.val_generate_samples=0").arguments
        config = nemo_vlm.load_config(*arguments())
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
        trainer = make_trainer(tmp_path, callbacks=[saver], logger=False, **BF16)
        module, data = VLMModule(config), VLMDataModule(config)
        trainer.fit(module, data)
        paths = [tmp_path / f"step={step}.ckpt" for step in (2, 1)]
        expected = [trainer.validate(module, data, ckpt_path=path)[0] for path in paths]
        trainer.save_checkpoint(tmp_path / "again")  # A reader prefers masters to weights.
        assert digests(tmp_path / "again").items() <= digests(paths[-1]).items()

        frozen = nemo_vlm.load_config(*arguments("model.freeze=[vision]"))
        module, data = VLMModule(frozen), VLMDataModule(frozen)
        trainer = make_trainer(tmp_path, logger=False, **BF16)
        assert [trainer.validate(module, data, ckpt_path=path)[0] for path in paths] == expected

    in_a_fork(script)


def test_full_dpo_has_a_reference_for_other_pairs_after_a_fit(tmp_path):
    def script():
        run = Run(tmp_path, "objective=dpo", "trainer.max_steps=2", dropout=False)
        for name, split, wrong in (
            ("train", "train", "no"),
            ("val", "val", "no"),
            ("b", "val", "who"),
        ):
            pairs = [record | {"rejected_response": wrong} for record in records(run, split)]
            (run.data / f"{name}.jsonl").write_text("\n".join(map(json.dumps, pairs)))
        config, other = (
            nemo_vlm.load_config(*run.arguments(f"data.val={run.data}/{name}.jsonl"))
            for name in ("val", "b")
        )
        trainer, module = make_trainer(tmp_path, logger=False), VLMModule(config)
        trainer.fit(module, VLMDataModule(config))
        trainer.save_checkpoint(tmp_path / "saved")
        (values,) = trainer.validate(module, VLMDataModule(other))
        fresh = make_trainer(tmp_path, logger=False)
        (expected,) = fresh.validate(VLMModule(other), VLMDataModule(other), tmp_path / "saved")
        assert values["val/loss"] == pytest.approx(expected["val/loss"])

    in_a_fork(script)


def test_validate_rejects_a_checkpoint_of_another_model_with_the_same_shapes(tmp_path):
    def script():
        arguments = Run(tmp_path, "peft=lora", "trainer.max_steps=1").arguments
        config, trainer = nemo_vlm.load_config(*arguments()), make_trainer(tmp_path)
        trainer.fit(VLMModule(config), VLMDataModule(config))
        path = trainer.checkpoint_callback.best_model_path

        def validate(change):
            other, trainer = nemo_vlm.load_config(*arguments(change)), make_trainer(tmp_path)
            trainer.validate(VLMModule(other), VLMDataModule(other), ckpt_path=path)

        validate("peft.dropout=0.3")
        with pytest.raises(UserError, match=r"other peft\.\* settings"):
            validate("peft.alpha=3")
        with pytest.raises(UserError, match="rotary_base"):
            validate("model.decoder.rotary_base=50")

    in_a_fork(script)


class Interrupted(VLMModule):
    def on_train_batch_end(self, *_):
        raise KeyboardInterrupt


def test_the_sigint_handler_is_restored_after_an_interrupted_fit(tmp_path):
    def script():
        config = nemo_vlm.load_config(*Run(tmp_path).arguments())
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(SystemExit):
            make_trainer(tmp_path).fit(Interrupted(config), VLMDataModule(config))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    in_a_fork(script)


class AddsToTheLoss(VLMModule):
    def training_step(self, batch):
        loss = super().training_step(batch)
        loss += 1
        return loss


class ReplacesOptimizer(VLMModule):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class AddsWeights(VLMModule):
    def setup(self, stage):
        self.head = torch.nn.Linear(1, 1)


class Clips(VLMModule):
    def configure_gradient_clipping(self, optimizer, **_):
        self.clip_gradients(optimizer, gradient_clip_val=0.5)


class FreezesLate(VLMModule):
    def on_train_start(self):
        self.model.bare_chunks[0].decoder.requires_grad_(False)


class SkipsABatch(VLMModule):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 1 else None


def test_unsupported_trainer_features_raise_and_name_the_config_key(tmp_path):
    def script():
        config = nemo_vlm.load_config(*Run(tmp_path).arguments())
        for module, arguments, message in [
            (VLMModule, {"accumulate_grad_batches": 2}, "data.global_batch_size"),
            (VLMModule, {"gradient_clip_val": 1}, "optim.clip_grad"),
            (VLMModule, {"limit_train_batches": 1}, "data.max_samples"),
            (VLMModule, {"precision": "bf16-true"}, "trainer.precision"),
            (VLMModule, {"max_epochs": -1}, "max_steps"),
            (VLMModule, {"strategy": MegatronStrategy(context_parallel_size=2)}, "devices"),
            (AddsToTheLoss, {}, "objective="),
            (ReplacesOptimizer, {}, r"optim\.\*"),
            (AddsWeights, {}, "head.weight"),
            (Clips, {}, "optim.clip_grad"),
            (FreezesLate, {}, "model.freeze"),
            (SkipsABatch, {}, "ended an epoch early"),
        ]:
            trainer = make_trainer(tmp_path, enable_checkpointing=False, **arguments)
            with pytest.raises(UserError, match=message):
                trainer.fit(module(config), VLMDataModule(config))
        other = nemo_vlm.load_config(*Run(tmp_path).arguments("seed=1"))
        with pytest.raises(UserError, match="seed"):
            make_trainer(tmp_path).fit(VLMModule(config), VLMDataModule(other))
        staged = nemo_vlm.load_config(*Run(tmp_path).arguments("first_stage.optim.lr=1"))
        with pytest.raises(UserError, match="first_stage does nothing"):
            make_trainer(tmp_path).fit(VLMModule(staged), VLMDataModule(staged))
        with pytest.raises(UserError, match="MegatronStrategy"):
            make_trainer(tmp_path, strategy="auto").fit(VLMModule(config), VLMDataModule(config))
        with pytest.raises(UserError, match="tensor_model_parallel_size"):
            MegatronStrategy(tensor_model_paralel_size=2)

    in_a_fork(script)


class CountsTokens(SFT):
    metrics = ("tokens",)

    def sums(self, record, log_probs):
        return super().sums(record, log_probs) | {"tokens": 1}


def test_an_objective_term_may_not_shadow_a_built_in_metric(tmp_path):
    def script():
        objective = f"objective._target_={__name__}.CountsTokens"
        config = nemo_vlm.load_config(*Run(tmp_path).arguments(objective))
        with pytest.raises(UserError, match="train/tokens"):
            make_trainer(tmp_path, max_steps=1).fit(VLMModule(config), VLMDataModule(config))

    in_a_fork(script)


NOTEBOOK = """
import json, sys, torch, lightning as L, nemo_vlm

torch.set_num_threads(2)
torch.ones(999, 999) @ torch.ones(999, 999)
settings, image = json.loads(sys.argv[1]), sys.argv[2]
config = nemo_vlm.load_config(*settings)

class Noting(nemo_vlm.VLMModule):
    def on_train_batch_end(self, outputs, *_):
        losses[-1].append(float(outputs["loss"]))

class Stop(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == 2

stop = "trainer.callbacks.stop._target_=__main__.Stop"
result = nemo_vlm.train(nemo_vlm.load_config(*settings, stop, "trainer.devices=2"))
model = nemo_vlm.load(result)
answer = model.ask("Which?", image=image)

losses, data = [], nemo_vlm.VLMDataModule(config)
for devices in (2, 2, 1):
    losses.append([])
    trainer = L.Trainer(strategy=nemo_vlm.MegatronStrategy(), devices=devices)
    trainer.fit(Noting(config), data)
    assert model.ask("Which?", image=image) == answer
json.dump([result.metrics, losses], open("outcome", "w"))
"""


@pytest.mark.exhaustive
def test_a_notebook_trains_repeatedly_on_one_or_two_processes(tmp_path):
    run = Run(tmp_path, dropout=False)
    run.finish()
    settings = [word for word in run.arguments("run_dir=notebook") if "devices" not in word]
    python(tmp_path, "-", json.dumps(settings), run.data / "val-0.png", source=NOTEBOOK)
    metrics, losses = json.loads((tmp_path / "outcome").read_text())
    expected = run.column("train/loss")
    assert metrics["step"] == 2 and "val/loss" in metrics
    assert metrics["train/loss"] == pytest.approx(expected[1], rel=1e-5)
    assert losses == [pytest.approx(expected, rel=1e-5)] * 3


def test_train_raises_the_user_error_that_the_cli_prints(tmp_path):
    (tmp_path / "config.yaml").touch()
    with pytest.raises(UserError, match=r"^\S+ is not a training run's folder"):
        nemo_vlm.train(f"run_dir={tmp_path}")


class InterruptsTheCaller(L.Callback):
    def __init__(self, caller):
        self.caller = caller

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 1:
            os.kill(self.caller, signal.SIGINT)


@pytest.mark.exhaustive
def test_interrupting_train_saves_the_step(tmp_path):
    def script():
        run = Run(tmp_path, "trainer.max_steps=10000", "checkpoint.every_n_steps=null")
        target = f"_target_:{__name__}.InterruptsTheCaller,caller:{os.getpid()}"
        with pytest.raises(KeyboardInterrupt, match="which is saved"):
            nemo_vlm.train(*run.arguments(f"trainer.callbacks.mine={{{target}}}"))
        assert run.checkpoint(run.column("step")[-1]).is_dir()

    in_a_fork(script)


def test_the_training_memory_estimate_blocks_fit_but_not_validate(tmp_path):
    config = nemo_vlm.load_config(*Run(tmp_path, "memory.limit_gb=0.01").arguments())

    def job():
        data = VLMDataModule(config)
        (scores,) = make_trainer(tmp_path).validate(VLMModule(config), datamodule=data)
        assert scores["val/loss"] > 0
        with pytest.raises(UserError, match="GB too little"):
            make_trainer(tmp_path).fit(VLMModule(config), datamodule=data)

    in_a_fork(job)
