"""The `nemo-vlm-export` command: it writes a run or checkpoint as a Hugging Face folder."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nemo_vlm.checkpoint.folders import read_record
from nemo_vlm.checkpoint.pretrained.settings import inherited_data_settings
from nemo_vlm.checkpoint.pretrained.sources import PretrainedModel, locate
from nemo_vlm.cli.app import command
from nemo_vlm.cli.launcher.console import announce_imports
from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.run import RunConfig
from nemo_vlm.imports import without_garbage_collection
from nemo_vlm.models.registry import architecture_of
from nemo_vlm.parallel.device.allocator import reuse_freed_memory
from nemo_vlm.printable import printable
from nemo_vlm.run_folder.jsonl import JsonLines, reporting_write_errors


@dataclass(frozen=True)
class ExportOptions:
    """The keys that only `nemo-vlm-export` has."""

    out: Path | None
    merge: bool = True
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    push_to_hub: str | None = None
    private: bool | None = None


@command("export", ExportOptions)
def main(config: RunConfig, options: ExportOptions) -> None:
    """Write a run's newest checkpoint, or any other, as a Hugging Face folder.

    nemo-vlm-export model.pretrained=runs/my-run out=my-model
    nemo-vlm-export model.pretrained=runs/my-run push_to_hub=my-org/my-model

    A LoRA adapter is merged into the weights; merge=false writes a PEFT adapter instead. Unless
    you set dtype=, the weights get a dtype that is precise enough to keep what training changed.
    An upload is private, unless you set private=false.
    """
    if not config.model.pretrained:
        raise UserError("Name the run or checkpoint to export with model.pretrained=.")
    repo_id = options.push_to_hub
    require(
        options.out or repo_id, "out is not set. Give it a folder, or add push_to_hub=org/name."
    )
    require(
        repo_id or options.private is None, "private does nothing without push_to_hub=org/name."
    )
    require(
        repo_id is None or re.fullmatch(r"[\w.-]+/[\w.-]+", repo_id),
        f"push_to_hub={repo_id} is not a model's name on the Hub. Write push_to_hub=org/name.",
    )
    source = locate(config.model.pretrained)
    if not (options.merge or source.is_checkpoint):
        raise UserError(f"{source.name} is not a LoRA run. Leave out merge=false.")

    announce_imports()
    if repo_id:
        from nemo_vlm.checkpoint.hf.upload import create_repository

        create_repository(repo_id, private=options.private is not False)
    if options.out:
        return _export(config, options, source, options.out)
    with reporting_write_errors(
        Path(config.cache_dir, "export")
    ):  # /tmp is often too small for a model
        scratch = tempfile.TemporaryDirectory(prefix="export-", dir=config.cache_dir)
    with scratch:
        return _export(config, options, source, Path(scratch.name, "model"))


def _export(config: RunConfig, options: ExportOptions, source: PretrainedModel, out: Path) -> None:
    """Writes the model to `out`, uploads it if asked to, and prints how to serve it."""
    with without_garbage_collection():
        from nemo_vlm.checkpoint.hf.export import export, export_folder
        from nemo_vlm.checkpoint.hf.serving import server_commands, video_advice
    reuse_freed_memory()

    def serving_commands(name: str) -> str:
        return server_commands(name, out, config.model, config.data) if architecture_of(out) else ""

    if source.is_checkpoint:
        advice = export(source.folder, out, options.merge, options.dtype)
    else:
        advice = export_folder(config.model, source, out, options.dtype)
    if options.out:
        print(f"Exported {source.address} to {out}")
    if repo_id := options.push_to_hub:
        from nemo_vlm.checkpoint.hf.model_card import model_card
        from nemo_vlm.checkpoint.hf.upload import upload

        card = model_card(
            repo_id, out, source, _validation_scores(source), serving_commands(repo_id)
        )
        visibility = "public" if options.private is False else "private"
        url = upload(repo_id, out, card)
        print(f"Uploaded {source.address} to {url}, which is {visibility}.")
    if not options.out and not options.merge:
        advice = ""  # it names the temporary folder
    is_fine_tuned = bool(inherited_data_settings(source, config.model.family))
    video_note = video_advice(config.model, config.data) if is_fine_tuned else ""
    commands = serving_commands(_served_name(out) if options.out else str(repo_id))
    for text in filter(None, (advice, video_note, commands)):
        print(printable(text))


def _served_name(out: Path) -> str:
    """Returns `out` relative to the working folder. Requests to a server use this name."""
    name = str(out.relative_to(Path.cwd())) if out.is_relative_to(Path.cwd()) else str(out)
    return f"./{name}" if name.startswith("-") else name


def _validation_scores(source: PretrainedModel) -> dict[str, float]:
    """Returns the validation metrics of a checkpoint's step, if it is still in its run folder."""
    checkpoint = source.folder.resolve()
    if not (source.is_checkpoint and checkpoint.parent.name == "checkpoints"):
        return {}
    step = read_record(checkpoint)["step"]
    return {
        name.removeprefix("val/"): round(value, 4)
        for row in JsonLines(checkpoint.parents[1] / "metrics.jsonl").read()
        for name, value in row.items()
        if row.get("step") == step and name.startswith("val/") and value is not None
    }
