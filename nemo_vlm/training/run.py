"""Runs one rank's whole training job, from locking the run folder to exporting the model."""

import contextlib
import dataclasses
import logging
import secrets
import shutil
import signal
import socket
import time
from pathlib import Path
from typing import Any, NamedTuple

from nemo_vlm.checkpoint import folders
from nemo_vlm.checkpoint.hf.assets import write_assets
from nemo_vlm.checkpoint.hf.base_copies import copy_base_models
from nemo_vlm.checkpoint.hf.export import check_export_folder, export
from nemo_vlm.checkpoint.hf.load import check_weights, fingerprint
from nemo_vlm.checkpoint.hf.serving import video_advice
from nemo_vlm.checkpoint.hf.weights import describe_origin, find_sources
from nemo_vlm.checkpoint.io import MegatronCheckpointIO
from nemo_vlm.checkpoint.pretrained.lineage import REPLACEABLE, read_origin
from nemo_vlm.checkpoint.pretrained.sources import read_export_record
from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.files import write_config
from nemo_vlm.config.parts import Part
from nemo_vlm.config.run import CheckpointConfig, RunConfig
from nemo_vlm.parallel.collectives import all_gather_object, all_gather_unique, on_rank_zero
from nemo_vlm.parallel.groups import initialize_model_parallel
from nemo_vlm.reporting import terminal
from nemo_vlm.reporting.loggers import make_loggers
from nemo_vlm.reporting.wandb_sync import print_wandb_sync_hint
from nemo_vlm.run_folder.folder import RunFolder
from nemo_vlm.run_folder.identity import BASE_WEIGHTS
from nemo_vlm.run_folder.secrets import check_nothing_is_hidden, without_callback_secrets
from nemo_vlm.training.callbacks import reporting_callbacks
from nemo_vlm.training.callbacks.checkpointing import (
    Checkpointing,
    is_out_of_patience,
    validations_since_best,
)
from nemo_vlm.training.data_module import OpenedDataModule
from nemo_vlm.training.interruptions import Stopped
from nemo_vlm.training.memory_errors import explain_memory_error
from nemo_vlm.training.module import VLMModule
from nemo_vlm.training.resuming import (
    ResumePoint,
    check_same_run,
    checkpoint_replaces_base,
    describe_run,
    find_checkpoint,
)
from nemo_vlm.training.trainer import make_trainer

logger = logging.getLogger(__name__)

_NFS_CACHE_SECONDS = 90  # NFS may take a minute to show a new folder on another node
_SKIP_EXPORT_ADVICE = "set checkpoint.export=false, and run it again"
# A config may have these without the user setting them, so they need no validation data.
_DEFAULT_KEEP_BEST = (None, "val/loss", "val/exact_match", "val/reward")


class _BaseModel(NamedTuple):
    """The pretrained weights that a run loads, which a LoRA run may have copied into its folder."""

    config: RunConfig  # with the paths of those copies in place of the originals
    origins: dict[Part, Any]  # where each copied part came from


def train(config: RunConfig) -> int:
    """Trains a new run or resumes an existing one, then exports the model. Returns 0.

    Raises:
        Stopped: After a stop signal, once the current step is saved.
    """
    initialize_model_parallel(config.strategy)
    # The default run_dir holds a timestamp, which differs between the ranks under torchrun.
    config = dataclasses.replace(config, run_dir=on_rank_zero(lambda: config.run_dir))
    folder = RunFolder(config.run_dir)
    on_rank_zero(lambda: check_nothing_is_hidden(config))
    on_rank_zero(lambda: check_weights(config.model, config.peft))
    on_rank_zero(folder.claim)
    try:
        _require_shared_folder(config, folder)
        resume_point = find_checkpoint(folder)
        data = OpenedDataModule(config)
        _require_validation(config, data)
        finished = on_rank_zero(
            lambda: _is_finished(config, folder, resume_point.step, data.total_steps)
        )
        record = on_rank_zero(lambda: _checked_record(config, data, resume_point, finished))
        if not finished and _should_export(config):
            on_rank_zero(lambda: check_export_folder(folder.export, _SKIP_EXPORT_ADVICE))
        on_rank_zero(lambda: _clean_up_checkpoints(folder, resume_point))
        base = on_rank_zero(lambda: _preserve_base_model(config, folder, resume_point))
        step = resume_point.step
        if finished:
            logger.info("This run has already finished, at step %d.", step)
        else:
            step = _fit(config, data, folder, resume_point, record, base)
        best = on_rank_zero(lambda: folders.find_best(folder.checkpoints, config.checkpoint)[0])
        out_of_patience = on_rank_zero(lambda: _ran_out_of_patience(config, folder, step))
        export_step = folders.step_of(best) if out_of_patience and best else step
        exported = on_rank_zero(
            lambda: _export(config, folder, export_step, is_new=step > resume_point.step)
        )
        on_rank_zero(
            lambda: terminal.print_final_summary(config, exported, step, best, out_of_patience)
        )
    finally:
        folder.release()
    return 0


def _require_shared_folder(config: RunConfig, folder: RunFolder) -> None:
    """Raises unless every node sees rank 0's run folder. Otherwise no checkpoint would be whole."""
    if config.trainer.num_nodes == 1:
        return

    def write_marker() -> Path:
        marker = folder.path / f".shared-{secrets.token_hex(8)}"
        with folder.writing():
            marker.touch()
        return marker

    marker = on_rank_zero(write_marker)
    deadline = time.monotonic() + min(_NFS_CACHE_SECONDS, 30 * config.strategy.timeout_minutes)
    while not marker.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    missing = all_gather_unique([] if marker.exists() else [socket.gethostname()])
    on_rank_zero(marker.unlink)
    require(
        not missing,
        f"{folder.path} on {', '.join(missing)} is not the folder that the first node sees. "
        "Put run_dir on a file system that all nodes share.",
    )


def _checked_record(
    config: RunConfig, data: OpenedDataModule, resume_point: ResumePoint, finished: bool
) -> dict[str, Any]:
    """Returns the run's record. Raises if the folder's checkpoint belongs to a different run."""
    record = describe_run(config, data, _base_fingerprint(config, resume_point))
    if resume_point.checkpoint:
        check_same_run(resume_point.checkpoint, record, config, finished)
    return record


def _base_fingerprint(config: RunConfig, resume_point: ResumePoint) -> str:
    """Returns the pretrained weights' fingerprint, from the checkpoint if they are gone."""
    if resume_point.checkpoint and checkpoint_replaces_base(config, resume_point.checkpoint):
        return folders.read_record(resume_point.checkpoint)["identity"][BASE_WEIGHTS]
    return fingerprint(config.model)


def _clean_up_checkpoints(folder: RunFolder, resume_point: ResumePoint) -> None:
    """Removes unfinished saves, sets damaged checkpoints aside, and lists those never pruned."""
    with folder.writing():
        folders.remove_leftovers(folder.checkpoints)
        resume_point.set_damaged_aside()
    if names := [checkpoint.name for checkpoint in _protected_checkpoints(folder)]:
        logger.info(
            "keep_last spares %s: a LoRA run from an earlier release may use one as its base "
            "model. If you have no such run, you may delete them.",
            ", ".join(names),
        )


def _preserve_base_model(
    config: RunConfig, folder: RunFolder, resume_point: ResumePoint
) -> _BaseModel:
    """Copies the base model into the run folder, if it is needed there and may be deleted.

    It is needed when the run's checkpoints hold only the trained weights, as with LoRA.
    """
    if not config.saves_only_trained:
        return _BaseModel(config, {})
    sources = find_sources(config.model)
    if not folder.record():
        folder.update_record()  # run.json marks the folder as a run's, once it has files
    with folder.writing():
        model = copy_base_models(config.model, sources, folder.checkpoints)
    checkpoint = resume_point.checkpoint
    origin = read_origin(checkpoint) if checkpoint else describe_origin(sources, False)
    origins = {part: origin["sources"][part] for part in sources if sources[part].is_transient}
    return _BaseModel(dataclasses.replace(config, model=model), origins)


def _protected_checkpoints(folder: RunFolder) -> list[Path]:
    """Returns the checkpoints that must never be pruned.

    An earlier release wrote them, and its LoRA runs use their base checkpoint without copying it.
    """
    checkpoints = []
    for checkpoint in folders.newest_first(folder.checkpoints):
        with contextlib.suppress(OSError, ValueError):  # a damaged one cannot be a base model
            if not folders.read_record(checkpoint).get(REPLACEABLE):
                checkpoints.append(checkpoint)
    return checkpoints


def _require_validation(config: RunConfig, data: OpenedDataModule) -> None:
    """Raises if a setting needs validation data and there is none."""
    needs = {"trainer.early_stopping_patience": config.trainer.early_stopping_patience}
    best = config.checkpoint.keep_best
    needs[f"checkpoint.keep_best={best}"] = best not in _DEFAULT_KEEP_BEST
    for key, value in (needs | {"metrics": config.metrics}).items():
        require(
            data.val_set is not None or not value,
            f"{key} does nothing without validation data. Set data.val or data.val_fraction.",
        )


def _is_finished(config: RunConfig, folder: RunFolder, step: int, total_steps: int) -> bool:
    """Returns whether the run ended at `step`, by reaching its length or by stopping early."""
    stopped_early = folder.record().get("stopped_early") == {"step": step, "of": total_steps}
    return step >= total_steps or stopped_early or _ran_out_of_patience(config, folder, step)


def _ran_out_of_patience(config: RunConfig, folder: RunFolder, step: int) -> bool:
    """Returns whether `trainer.early_stopping_patience` had run out at this saved step."""
    record = folders.read_record(folder.checkpoints / f"step-{step}") if step else {}
    since_best = validations_since_best(record, config.checkpoint.keep_best)
    return is_out_of_patience(since_best, config.trainer)


def _fit(
    config: RunConfig,
    data: OpenedDataModule,
    folder: RunFolder,
    resume_point: ResumePoint,
    record: dict[str, Any],
    base: _BaseModel,
) -> int:
    """Builds the Trainer and runs it. Returns the last step, which has been saved."""
    extras = folders.partial_path(folder.checkpoints / "extras")

    def begin() -> None:
        """Records this start, and writes the config and the model's assets."""
        if folder.record().get("starts") and not resume_point.checkpoint:
            logger.info("%s has no checkpoint yet, so the run starts at step 1.", folder.path)
        folder.record_start(config, resume_point.step, record["fingerprints"])
        with folder.writing():
            write_config(without_callback_secrets(config), folder.path / "config.yaml")
            (extras / "assets").mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder.path / "config.yaml", extras / "config.yaml")
            write_assets(base.config, data.encoder.tokenizer, extras / "assets", base.origins)

    on_rank_zero(begin)
    io = MegatronCheckpointIO(
        background=config.checkpoint.background,
        extras=extras,
        after_save=lambda: _after_save(config.checkpoint, folder),
    )
    module = VLMModule(base.config, data)
    module.memory.persist_in(folder.path)
    checkpointing = Checkpointing(config, folder, io, record, resume_point.step)
    callbacks = [*reporting_callbacks(config, module), checkpointing]
    trainer = make_trainer(
        config, data, callbacks=callbacks, logger=make_loggers(config) or False, checkpoint_io=io
    )
    try:
        trainer.fit(module, datamodule=data, ckpt_path=resume_point.checkpoint)
    except (MemoryError, RuntimeError, OSError) as error:
        if message := explain_memory_error(error, config, module.micro_batch):
            raise UserError(message) from None
        raise
    on_rank_zero(lambda: folders.remove_leftovers(folder.checkpoints))
    signals = all_gather_object(checkpointing.stopped_by or checkpointing.request.signal)
    if signal_number := next(filter(None, signals), 0):
        on_rank_zero(lambda: print_wandb_sync_hint(config.run_dir))
        summary = (
            f"Stopped by {signal.Signals(signal_number).name} after step {checkpointing.saved_step}"
        )
        raise Stopped(signal_number, f"{summary}, which is saved. {folder.how_to_resume}")
    checkpointing.request.stop_listening()
    return checkpointing.saved_step


def _after_save(settings: CheckpointConfig, folder: RunFolder) -> None:
    """Prunes old checkpoints, and records the newest saved step in the run folder."""
    _prune(settings, folder)  # first, as the disk may be full
    folder.update_record(saved_step=folders.step_of(folders.newest_first(folder.checkpoints)[0]))


def _prune(settings: CheckpointConfig, folder: RunFolder) -> None:
    """Deletes the checkpoints that `checkpoint.*` does not keep. A failure is only a warning."""
    try:
        folders.prune(folder.checkpoints, settings, _protected_checkpoints(folder))
    except OSError as error:  # the new checkpoint is safe, so this need not end the run
        logger.warning("Could not delete old checkpoints in %s: %s", folder.checkpoints, error)


def _export(config: RunConfig, folder: RunFolder, step: int, is_new: bool) -> Path | None:
    """Exports `step` in Hugging Face format, unless an earlier start of the run already has.

    Returns the export's folder, or None if this run does not export.
    """
    _prune(config.checkpoint, folder)  # in case the run was killed just after its last save
    if not _should_export(config):
        return None
    if is_new or not _is_exported(folder.export, step):
        check_export_folder(folder.export, _SKIP_EXPORT_ADVICE)
        advice = export(folder.checkpoints / f"step-{step}", folder.export)
        terminal.print_rank_zero(
            "\n".join(filter(None, (f"\n{advice}", video_advice(config.model, config.data))))
        )
    return folder.export


def _should_export(config: RunConfig) -> bool:
    """Returns whether the run ends with an export. A composed model needs a pretrained part."""
    model = config.model
    sources = (model.pretrained, model.vision.pretrained, model.decoder.pretrained)
    return config.checkpoint.export and (model.family != "composed" or any(sources))


def _is_exported(out: Path, step: int) -> bool:
    """Returns whether `out` holds a complete export of `step`."""
    record = read_export_record(out)
    return record.get("step") == step and all((out / name).exists() for name in record["files"])
