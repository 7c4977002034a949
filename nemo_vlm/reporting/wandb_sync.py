"""Tells the user how to upload a run that Weights & Biases logged offline."""

import shlex
from pathlib import Path

from nemo_vlm.printable import print_rank_zero


def sync_command(run_dir: Path) -> str | None:
    """Returns the command that uploads a run's offline logs. Each restart adds a folder to them."""
    folders = sorted((run_dir / "wandb").glob("offline-run-*"))
    return shlex.join(["wandb", "sync", *map(str, folders)]) if folders else None


def print_wandb_sync_hint(run_dir: str) -> None:
    """Prints the command that uploads the run's offline W&B logs, if it has any."""
    if command := sync_command(Path(run_dir)):
        print_rank_zero(f"To upload the offline Weights & Biases run: {command}")
