"""Logs to Weights & Biases (W&B). It never prompts for a login, and never stops a run."""

import logging
import os
import secrets
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from lightning.fabric.loggers.logger import _DummyExperiment, rank_zero_experiment
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from nemo_vlm.config.run import RunConfig
from nemo_vlm.evaluation.examples import ScoredExample
from nemo_vlm.printable import one_line
from nemo_vlm.run_folder.jsonl import atomic_text_file
from nemo_vlm.run_folder.secrets import scrub

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 60  # how long to wait for the server, at the start and at the end
THUMBNAIL_SIDE = 512


class SafeWandbLogger(WandbLogger):
    """A W&B logger that turns itself off with one warning if W&B fails."""

    def __init__(self, config: RunConfig) -> None:
        super().__init__(save_dir=config.run_dir, project=config.logger.project or "nemo-vlm")
        self._config = config
        self._folder = Path(config.run_dir).absolute() / "wandb"
        self._closed = False
        self._failed = False
        self._cleanup = ExitStack()

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        """Returns the W&B run or, once it has ended or failed, an object that ignores calls."""
        if self._experiment is None and not self._closed:
            with self._close_on_error():
                self._start()
        return _DummyExperiment() if self._closed else self._experiment

    @rank_zero_only
    def log_hyperparams(self, params: dict[str, Any] | Namespace) -> None:
        if self._is_running():
            with self._close_on_error():
                super().log_hyperparams(params)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        # W&B's own `step=` drops rows that go backwards, as they do after a restart.
        row = dict(metrics) if step is None else {**metrics, "step": step}
        # These metric names contain JSON keys, which may be private data from a sample.
        if not self._config.logger.log_samples:
            row = {name: value for name, value in row.items() if "/field_f1/" not in name}
        with self._close_on_error():
            self.experiment.log(row)

    @rank_zero_only
    def log_examples(
        self, examples: Sequence[ScoredExample], step: int, key: str = "val/answers"
    ) -> None:
        """Logs the examples as the table `key`, but only with `logger.log_samples=true`."""
        if not (self._config.logger.log_samples and self._is_running()):
            return
        with self._close_on_error():
            import wandb
            from wandb.sdk.data_types._private import MEDIA_TMP

            # Recreate W&B's temporary folder: an earlier fork of the process that imported wandb
            # deletes it on exit.
            Path(MEDIA_TMP.name).mkdir(mode=0o700, exist_ok=True)
            score_column = "right" if key == "val/answers" else "reward"
            table = wandb.Table(columns=["image", "question", "reference", "answer", score_column])
            for example in examples:
                thumbnail = next(example.thumbnails(THUMBNAIL_SIDE), None)
                table.add_data(
                    wandb.Image(thumbnail) if thumbnail else None,
                    example.question,
                    example.answer.ground_truth,
                    example.answer.prediction,
                    example.right if score_column == "right" else example.answer.reward,
                )
            self.log_metrics({key: table}, step)

    @rank_zero_only
    def finalize(self, status: str) -> None:
        if self._experiment is not None and not self._closed:
            with self._close_on_error():
                self._experiment.finish(exit_code=int(status != "success"))
            self._close()

    def _is_running(self) -> bool:
        """Starts the W&B run if needed, and returns whether it is active."""
        return not isinstance(self.experiment, _DummyExperiment)

    def _start(self) -> None:
        """Starts or resumes the W&B run, with all its files inside the run folder."""
        # Wandb reads these only from the environment, and some of them on import.
        os.environ["WANDB_SILENT"] = "true"
        os.environ["WANDB_ERROR_REPORTING"] = "false"
        for name, folder in (("WANDB_DATA_DIR", "data"), ("WANDB_CACHE_DIR", "cache")):
            if name not in os.environ:
                os.environ[name] = str(self._folder / folder)
                # Unset it before a sweep's next job.
                self._cleanup.callback(os.environ.pop, name, None)
        import wandb

        mode = self._mode()
        self._experiment = run = wandb.init(
            id=self._run_id(),
            resume="allow",  # also offline, or syncing a restart would replace the earlier logs
            mode=mode,
            dir=self._folder.parent,
            project=self._project,
            entity=self._config.logger.entity,
            name=self._config.logger.name or self._folder.parent.name,
            group=self._config.logger.group,
            settings=wandb.Settings(
                silent=True,
                console="off",
                init_timeout=TIMEOUT_SECONDS,
                finish_timeout=TIMEOUT_SECONDS,
                finish_timeout_raises=True,
                # The command line and a git remote's address can hold secrets.
                x_disable_meta=True,
                disable_git=True,
                save_code=False,
                # The system monitor may query a cloud provider's metadata service.
                x_disable_stats=mode != "online",
                x_disable_machine_info=mode != "online",
            ),
        )
        run.define_metric("step")
        run.define_metric("*", step_metric="step")
        if mode == "online":
            log.info("Weights & Biases: %s", run.url)

    def _mode(self) -> Any:
        """Returns the W&B mode. A run is online only if the user is logged in."""
        if self._config.logger.mode in ("offline", "disabled"):
            return self._config.logger.mode
        if _is_logged_in():
            return "online"
        if self._config.logger.mode == "online":
            log.warning("Weights & Biases runs offline: nobody is logged in. Run `wandb login`.")
        return "offline"

    def _run_id(self) -> str:
        """Returns the W&B run id, which is stored in the run folder so that a restart reuses it."""
        path = self._folder / "run-id"
        if not path.exists():
            with atomic_text_file(path) as file:
                file.write(secrets.token_hex(6) + "\n")
        return path.read_text().strip()

    @contextmanager
    def _close_on_error(self) -> Iterator[None]:
        """Catches any exception in the block, warns about the first one, and turns W&B off."""
        try:
            yield
        except Exception as error:
            if not self._failed:
                self._failed = True
                log.warning(
                    "Weights & Biases failed (%s). Training continues without it, "
                    "and metrics.jsonl has every metric.",
                    one_line(scrub(str(error) or type(error).__name__, self._config), 200),
                )
            self._close()

    def _close(self) -> None:
        """Stops W&B's background service process."""
        if not self._closed:
            self._closed = True
            with self._cleanup, suppress(Exception):
                import wandb

                wandb.teardown(exit_code=int(self._failed))


def _is_logged_in() -> bool:
    """Returns whether the client finds a login, without a prompt or a network request."""
    from wandb.sdk import wandb_setup
    from wandb.sdk.lib import wbauth

    host = wandb_setup.singleton().settings.base_url
    return wbauth.authenticate_session(host=host, source="nemo-vlm", prompt=False) is not None
