"""The Lightning logger that `logger=` names. Its files lie in the run folder."""

import csv
import io
import os
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from nemo_vlm.config.run import RunConfig
from nemo_vlm.training.rows import replacing, writing
from nemo_vlm.training.wandb_logger import SafeWandbLogger


def make_logger(config: RunConfig) -> Logger | Literal[False]:
    # Lightning reads the rank as it is imported, which a forked rank's parent may have done.
    rank_zero_only.rank = int(os.environ.get("RANK", 0))  # type: ignore[attr-defined]
    run_dir = Path(config.run_dir)
    match config.logger.type:
        case "wandb":
            return SafeWandbLogger(config)
        case "tensorboard":
            return ResumingTensorBoardLogger(run_dir)
        case "csv":
            return ResumingCSVLogger(run_dir)
    return False


class ResumingTensorBoardLogger(TensorBoardLogger):
    def __init__(self, run_dir: Path) -> None:
        super().__init__(run_dir, name="tensorboard", version="", default_hp_metric=False)

    @rank_zero_only
    def rewind(self, step: int) -> None:
        """Has TensorBoard discard what an earlier start logged after `step`."""
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        restart = Event(session_log=SessionLog(status=SessionLog.START))
        self.experiment.file_writer.add_event(restart, step + 1)


class ResumingCSVLogger(Logger):
    """`metrics.csv`. Lightning's own CSVLogger deletes its file when a run starts again."""

    def __init__(self, run_dir: Path) -> None:
        super().__init__()
        self._path = run_dir / "metrics.csv"
        self._columns: list[str] = []  # none until the file has been read

    @property
    def name(self) -> str:
        return "csv"

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self._path.parent)

    def log_hyperparams(self, params: dict[str, Any] | Namespace, *_: Any, **__: Any) -> None:
        """The config lies beside the file, as config.yaml."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        row = {"step": step} | {
            key: value.item() if hasattr(value, "item") else value for key, value in metrics.items()
        }
        if not row.keys() <= set(self._columns):
            self._write([*self._read(), row])
            return
        with writing(self._path), self._path.open("a", encoding="utf-8", newline="") as file:
            csv.DictWriter(file, self._columns).writerow(row)

    @rank_zero_only
    def rewind(self, step: int) -> None:
        """Drops what an earlier start logged after `step`."""
        self._write([row for row in self._read() if int(row["step"] or 0) <= step])

    def _read(self) -> list[dict[str, Any]]:
        if not self._path.exists():
            return []
        whole_lines = self._path.read_bytes().rpartition(b"\n")[0].decode()
        return list(csv.DictReader(io.StringIO(whole_lines, newline="")))

    def _write(self, rows: list[dict[str, Any]]) -> None:
        self._columns = list(dict.fromkeys(["step", *(key for row in rows for key in row)]))
        with replacing(self._path) as file:
            writer = csv.DictWriter(file, self._columns)
            writer.writeheader()
            writer.writerows(rows)
