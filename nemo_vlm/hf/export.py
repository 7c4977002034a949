"""Write a Hugging Face folder, in one process and one tensor at a time, with no model built."""

import logging
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_vlm.checkpoint.manifest import sync
from nemo_vlm.config.errors import UserError
from nemo_vlm.config.model import PARTS, ModelConfig
from nemo_vlm.families.registry import ARCHITECTURES
from nemo_vlm.families.settings import run_settings
from nemo_vlm.families.sources import EXPORT_RECORD, Source, read_json
from nemo_vlm.hf.adapter import write_adapter
from nemo_vlm.hf.assets import MODEL_FILES, TOKENIZER_FILES, copy_files
from nemo_vlm.hf.files import DTYPES, TensorFolder, write_json, write_shards
from nemo_vlm.hf.published import EMBEDDING, OUTPUT, Stored, stored_form
from nemo_vlm.hf.weights import CheckpointWeights, open_source, part_of
from nemo_vlm.planning.shapes import weight_shapes

_HALVES = (torch.bfloat16, torch.float16)


def export(checkpoint: Path, out: Path, merge: bool = True) -> None:
    """`merge=False` writes a LoRA run's adapter alone."""
    weights = CheckpointWeights(checkpoint)
    model, assets = weights.config.model, checkpoint / "assets"
    if out.resolve() in {source.folder.resolve() for source in weights.base_sources.values()}:
        raise UserError(f"{out} is the base model of this LoRA run. Choose another out.")
    step = re.fullmatch(r"step-(\d+)", checkpoint.resolve().name)
    record = {"step": step and int(step[1]), "data": run_settings(weights.config)["data"]}
    with _replacing(out, record) as folder:
        copy_files(assets, folder, (*MODEL_FILES, *TOKENIZER_FILES))
        if not merge:
            (folder / "config.json").unlink()  # or transformers would look for a whole model
            write_adapter(weights, folder)
            return
        dtypes = weights.origin["dtypes"] or {
            name: _exact_dtype(weights.dtype(name)) for name in weights.shapes
        }
        _write_weights(model, folder, dtypes, weights.shapes, _most_precise(weights))


def export_folder(model: ModelConfig, source: Source, out: Path) -> None:
    """Pass a Hugging Face folder through the same tables as a trained model."""
    weights = open_source(model, source, list(PARTS))
    with _replacing(out, read_json(source.folder / EXPORT_RECORD)) as folder:
        copy_files(source.folder, folder, (*MODEL_FILES, *TOKENIZER_FILES))
        dtypes = TensorFolder(source.folder).dtypes
        _write_weights(model, folder, dtypes, weights.shapes, weights.read)


def other_files(out: Path) -> list[str]:
    """What the folder holds that no export put there."""
    ours = {EXPORT_RECORD, *read_json(out / EXPORT_RECORD).get("files", ())}
    return sorted(file.name for file in out.glob("*") if file.name not in ours)


def _write_weights(
    model: ModelConfig,
    folder: Path,
    dtypes: dict[str, str],
    shapes: dict[str, tuple[int, ...]],
    read: Callable[[str], Tensor],
) -> None:
    """`dtypes` is by the source's names, if there is a source, and so tells their form too."""
    if missing := sorted(weight_shapes(model).keys() - shapes.keys()):
        raise UserError(f"Cannot export: the source lacks the tensor {missing[0]}.")
    architecture = ARCHITECTURES.get(read_json(folder / "config.json")["model_type"])
    if architecture:
        form = stored_form(model, architecture, architecture.roots_in(dtypes), shapes)
        if OUTPUT in dtypes:  # a tied source may hold the table twice
            form.setdefault(OUTPUT, Stored((EMBEDDING,), shapes[EMBEDDING]))
    else:
        form = {name: Stored((name,), shape) for name, shape in shapes.items()}
        if model.family != "composed":
            logging.getLogger(__name__).warning(
                f"transformers' {model.family} cannot express this architecture, so the export "
                "is in nemo-vlm's own form, which only model=auto loads."
            )

    def stacked(name: str) -> Tensor:
        first, *others = (read(ours) for ours in form[name].names)
        return torch.cat([first, *others]) if others else first

    write_shards(
        folder,
        {name: stored.shape for name, stored in form.items()},
        {name: dtypes.get(name, "F32") for name in form},
        stacked,
    )


def _exact_dtype(dtype: torch.dtype) -> str:
    """A custom connector may have buffers of integers."""
    names = {known: name for name, known in DTYPES.items()}
    return "F32" if dtype in _HALVES else names[dtype]


def _most_precise(weights: CheckpointWeights) -> Callable[[str], Tensor]:
    """A frozen weight was rounded for a half-precision run; its source may still have it whole."""
    sources = weights.surviving_sources()

    def read(name: str) -> Tensor:
        weight, source = weights.read(name), sources.get(part_of(name))
        is_rounded = weight.dtype in _HALVES and name in weights.saved
        if is_rounded and source and name in source.shapes:
            original = source.read(name)
            if torch.equal(original.to(weight.dtype), weight):
                return original
        return weight

    return read


@contextmanager
def _replacing(out: Path, record: dict[str, Any]) -> Iterator[Path]:
    """Gives a folder that becomes `out` once it is whole and on the disk."""
    out = out.resolve()
    _check_free(out)
    partial, previous = (out.parent / f".{out.name}.{kind}" for kind in ("partial", "previous"))
    try:
        for leftover in (partial, previous):
            shutil.rmtree(leftover, ignore_errors=True)
        partial.mkdir(parents=True)
        yield partial
        files = sorted(file.name for file in partial.iterdir())
        write_json(partial / EXPORT_RECORD, record | {"files": files})
        for path in (*partial.iterdir(), partial):
            sync(path)
        _check_free(out)  # again: writing a large model takes minutes
        if out.exists():
            out.rename(previous)
        partial.rename(out)
        sync(out.parent)
        shutil.rmtree(previous, ignore_errors=True)
    except OSError as error:
        raise UserError(
            f"Cannot write the export {out}: {error.strerror}. Free some space, or choose a new "
            "folder inside one that you can write to."
        ) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _check_free(out: Path) -> None:
    if not out.exists():
        return
    if not out.is_dir():
        raise UserError(f"{out} is a file. Choose a new or empty folder as out.")
    if others := other_files(out):
        raise UserError(
            f"{out} holds other files, such as {others[0]}, and an export overwrites nothing. "
            "Choose a new or empty folder as out."
        )
