"""Writes a Hugging Face folder in one process, one tensor at a time, without building a model."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_vlm.atomic import atomic_write, sync_tree
from nemo_vlm.checkpoint.hf.assets import MODEL_FILES, TOKENIZER_FILES, copy_assets, copy_files
from nemo_vlm.checkpoint.hf.base_copies import keep_earlier_export
from nemo_vlm.checkpoint.hf.composed import write_code
from nemo_vlm.checkpoint.hf.export_adapter import can_be_adapter, lora_stages, write_adapter
from nemo_vlm.checkpoint.hf.finetuned import TunedWeights, WeightReader, part_of
from nemo_vlm.checkpoint.hf.hf_weights import (
    EMBEDDING,
    OUTPUT,
    HFTensor,
    hf_tensor_layout,
    matching,
    placeholder_tensors,
    table_names,
    transposed_experts,
    with_expert_layout,
)
from nemo_vlm.checkpoint.hf.new_tokens import write_vocab_size
from nemo_vlm.checkpoint.hf.rounding import SAFETENSORS_CODES, Dtype, measure_retention
from nemo_vlm.checkpoint.hf.safetensors_io import DTYPE_NAMES, FLOATS, write_json, write_shards
from nemo_vlm.checkpoint.hf.serving import adapter_advice, dtype_advice, stored_dtype
from nemo_vlm.checkpoint.hf.source_format import (
    SourceFormat,
    find_source_format,
    recorded_source_format,
)
from nemo_vlm.checkpoint.hf.token_rows import read_padded, replace_rows
from nemo_vlm.checkpoint.hf.weights import CheckpointWeights, fingerprint_sources, open_source
from nemo_vlm.checkpoint.pretrained.lineage import EARLIER_EXPORT, REPLACEABLE, read_origin
from nemo_vlm.checkpoint.pretrained.settings import run_settings
from nemo_vlm.checkpoint.pretrained.sources import (
    ADAPTERS_BASE,
    EXPORT_RECORD,
    PretrainedModel,
    read_export_record,
    read_json,
)
from nemo_vlm.config.errors import UserError
from nemo_vlm.config.migrations import with_version
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.config.parts import PARTS, Part
from nemo_vlm.config.progress import progress
from nemo_vlm.models.registry import architecture_of
from nemo_vlm.planning.shapes import Shapes, model_weights, weight_shapes

ADAPTER = "adapter"  # the subfolder for the adapter, in a merged export that needed float32
_HALF_DTYPES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class _ExportedModel:
    """The weights to write, and the information needed to choose their dtype."""

    config: ModelConfig
    shapes: Shapes
    read: Callable[[str], Tensor]
    dtypes: dict[str, str]  # keyed by the source's tensor names, if any, which set the prefixes
    original: SourceFormat
    before: dict[Part, WeightReader | None]  # the weights before training, to measure the update
    computed_in: set[torch.dtype] = field(default_factory=set)  # a full fine-tune's compute dtypes


@dataclass(frozen=True)
class _AdapterBase:
    """The model that an exported adapter applies to."""

    address: str
    fingerprint: str
    resize_to: int | None = None  # the rows that the adapter needs, if the embedding has fewer


def export(checkpoint: Path, out: Path, merge: bool = True, dtype: Dtype = "auto") -> str:
    """Exports a checkpoint as a Hugging Face folder.

    Args:
        checkpoint: The checkpoint's folder.
        out: The folder to write. It must be new, empty or an earlier export.
        merge: Whether to merge LoRA into the weights. False writes a PEFT adapter.
        dtype: The weights' dtype. "auto" keeps the source's unless that would lose the update.

    Returns:
        Advice to print about the dtype and about serving, or "".
    """
    weights = CheckpointWeights(checkpoint)
    _check_out_is_not_base(out, weights)
    step = re.fullmatch(r"step-(\d+)", checkpoint.resolve().name)
    record = {"step": step and int(step[1]), "data": run_settings(weights.config)["data"]}
    record["val_fraction"] = weights.config.data.val_fraction
    if merge:
        return _export_merged(weights, out, record, dtype)
    with _replace_export(out, record) as folder:
        copy_assets(checkpoint, weights.config, folder)
        base = _write_as_adapter(weights, folder, out, dtype)
        record["base_fingerprint"] = base.fingerprint
    return adapter_advice(out, weights.config.model, weights.config.data, base.resize_to)


def _export_merged(
    weights: CheckpointWeights, out: Path, record: dict[str, Any], dtype: Dtype
) -> str:
    """Writes the whole model, and its adapter too if 16 bits would lose the update."""
    config, base = weights.config.model, None
    with _replace_export(out, record) as folder:
        copy_assets(weights.folder, weights.config, folder)
        original = recorded_source_format(weights.folder, config)
        dtypes = original.dtypes or _lossless_dtypes(weights)
        before = {part: weights.before_training(part) for part in weights.origin["sources"]}
        computed_in = set() if weights.has_adapters else set(map(weights.dtype, weights.saved))
        read = _unrounded_reader(weights)
        model = _ExportedModel(config, weights.shapes, read, dtypes, original, before, computed_in)
        notes = [_write_model(model, folder, dtype), _quantization_note(weights)]
        is_widened = "BF16" in dtypes.values() or "F16" in dtypes.values()
        is_widened &= dtype == "auto" and stored_dtype(folder) == "float32"
        if is_widened and can_be_adapter(weights):
            (adapter_folder := folder / ADAPTER).mkdir()
            copy_files(folder, adapter_folder, (*MODEL_FILES, *TOKENIZER_FILES))
            base = _write_as_adapter(weights, adapter_folder, out / ADAPTER, dtype)
            _write_record(adapter_folder, record | {"base_fingerprint": base.fingerprint})
    if base:
        notes.append(
            f"To serve it in 16 bits without rounding, use the adapter in {out / ADAPTER}."
        )
        notes.append(adapter_advice(out / ADAPTER, config, weights.config.data, base.resize_to))
    return "\n".join(filter(None, notes))


def _write_as_adapter(
    weights: CheckpointWeights, folder: Path, out: Path, dtype: Dtype
) -> _AdapterBase:
    """Adds the adapter to a folder of assets, and returns its base."""
    base = _resolve_adapter_base(weights, folder, out)
    (folder / "config.json").unlink()  # or transformers would look for a full model
    write_adapter(weights, folder, base.address, SAFETENSORS_CODES.get(dtype, "F32"))
    return base


def _quantization_note(weights: CheckpointWeights) -> str | None:
    """Returns a warning that a quantized run's merged export may answer differently, or None."""
    kind, has_adapter = weights.config.model.quantize, bool(weights.adapted)
    can_export_adapter = has_adapter and "connector" in weights.base
    alternative = (
        ", or nemo-vlm-export merge=false on a quantized base," if can_export_adapter else ""
    )
    return kind and (
        f"The run computed with {kind} weights. This export has its training merged into the "
        f"unquantized base, so its answers may differ a little. The run folder itself{alternative} "
        "gives the model as it was trained."
    )


def export_folder(
    model: ModelConfig, source: PretrainedModel, out: Path, dtype: Dtype = "auto"
) -> str:
    """Re-exports a Hugging Face folder with any adapter merged, and returns dtype advice."""
    weights, original = open_source(model, source, list(PARTS)), find_source_format(source, model)
    dtypes, record = original.dtypes or {}, read_export_record(source.folder, model.family)
    record.pop("base_fingerprint", None)
    before: dict[Part, WeightReader | None] = dict.fromkeys(PARTS)
    if isinstance(weights, TunedWeights):
        _check_out_is_not_base(out, weights)
        before |= weights.base
        model = replace(model, add_token_ids=tuple(weights.token_ids))
    with _replace_export(out, record) as folder:
        copy_files(source.model_files, folder, MODEL_FILES)
        copy_files(source.folder, folder, set(MODEL_FILES) - {"config.json"})
        copy_files(source.assets, folder, TOKENIZER_FILES)
        write_code(folder)
        write_vocab_size(model, folder)
        exported = _ExportedModel(model, weights.shapes, weights.read, dtypes, original, before)
        if dtype == "auto" and not source.base:
            _write_weights(exported, _tensors_to_write(exported, folder), folder, dtypes)
            return ""
        return _write_model(exported, folder, dtype)


def check_export_folder(out: Path, otherwise: str = "choose a new or empty folder as out") -> None:
    """Raises `UserError` unless `out` is absent, empty or an earlier export.

    Args:
        out: The folder that the export would replace.
        otherwise: An alternative fix, which ends the error message.
    """
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. Move it away, or {otherwise}.")
    if others := other_files(out):
        raise UserError(
            f"The export would replace {out}, which holds other files, such as {others[0]}. "
            f"Move them away, or {otherwise}."
        )


def other_files(out: Path) -> list[str]:
    """Returns the names of the files in `out` that no export wrote."""
    exported = {EXPORT_RECORD, *read_export_record(out).get("files", ())}
    return sorted(file.name for file in out.glob("*") if file.name not in exported)


def _check_out_is_not_base(out: Path, weights: WeightReader) -> None:
    """Raises `UserError` if writing `out` would overwrite a model that `weights` depends on."""
    if isinstance(weights, TunedWeights) and out.exists():
        folders = weights.folder, *(source.folder for source in weights.base_sources.values())
        if out.resolve() in {*map(Path.resolve, folders), *_original_base_folders(weights)}:
            raise UserError(f"{out} is the base model of this LoRA run. Choose another out.")
        for base in set(weights.base.values()):
            _check_out_is_not_base(out, base)


def _original_base_folders(weights: TunedWeights) -> set[Path]:
    """Returns the folders that held a LoRA checkpoint's base model when its run began."""
    sources = read_origin(weights.folder)["sources"] if weights.base else {}
    return {Path(source["folder"]) for source in sources.values()}


def _resolve_adapter_base(weights: CheckpointWeights, folder: Path, out: Path) -> _AdapterBase:
    """Returns a base model for the adapter that transformers loads.

    A base that exists only in a run's folder is written into the adapter's folder: a longer run
    replaces its hf/, and peft would silently put the adapter on the new weights.
    """
    last = lora_stages(weights)[-1]
    source = last.base_sources["connector"]
    if not isinstance(last.base["connector"], TunedWeights):
        fingerprint = fingerprint_sources(last.base_sources)
        embedding, _ = table_names(weights.config.model)
        rows, base_rows = (each.shapes[embedding][0] for each in (weights, last.base["decoder"]))
        resize_to = rows if rows > base_rows else None
        if not source.is_transient:
            return _AdapterBase(source.address, fingerprint, resize_to)
        # The base was a nemo-vlm export. Name that folder only if it has not been replaced since.
        for candidate in _original_base_folders(last):
            is_export = all((candidate / f).is_file() for f in (EXPORT_RECORD, "config.json"))
            if (
                is_export
                and not _is_in_run_folder(candidate)
                and _fingerprint(candidate) == fingerprint
            ):
                return _AdapterBase(str(candidate), fingerprint, resize_to)
    base, config = folder / ADAPTERS_BASE, weights.config.model
    base.mkdir()
    copy_files(folder, base, (*MODEL_FILES, *TOKENIZER_FILES))
    shapes, original = weight_shapes(config), recorded_source_format(weights.folder, config)
    dtypes = original.dtypes or dict.fromkeys(shapes, "F32")
    read = partial(read_padded, last.read_base, last.shapes, shapes)
    model = _ExportedModel(config, shapes, read, dtypes, original, dict.fromkeys(PARTS))
    _write_model(model, base, "auto")
    _write_record(base, {})
    return _AdapterBase(str(out.resolve() / ADAPTERS_BASE), _fingerprint(base))


def _is_in_run_folder(export: Path) -> bool:
    """Returns whether the export is one that a run wrote into its run folder."""
    return export.match(EARLIER_EXPORT) or (
        export.name == "hf" and export.with_name("run.json").is_file()
    )


def _fingerprint(folder: Path) -> str:
    """Returns the hash of the weights of the model in `folder`."""
    return fingerprint_sources(dict.fromkeys(PARTS, PretrainedModel(str(folder), folder)))


def _write_model(model: _ExportedModel, folder: Path, asked: Dtype) -> str:
    """Writes the weights and records their dtype in config.json. Returns dtype advice.

    With "auto", the dtype is the first of the source's, float16 and float32 that keeps the update.
    """
    hf_tensors, dtypes = _tensors_to_write(model, folder), model.dtypes
    source_dtype = next(
        (name for name, code in SAFETENSORS_CODES.items() if code in dtypes.values()), "float32"
    )
    in_float32 = [] if source_dtype == "float32" else _float32_tensors(dtypes, folder)
    # Rounding loses no training in fp32 tensors or in constants (which may be infinite bounds).
    exact = {
        weight_name
        for name in in_float32
        if name in hf_tensors
        for weight_name in hf_tensors[name].names
    }
    exact |= {name for name, weight in model_weights(model.config).items() if weight.is_constant}
    rounded = {name: shape for name, shape in model.shapes.items() if name not in exact}
    retention = measure_retention(rounded, model.read, model.before, model.config.add_token_ids)
    dtype: str = asked
    if asked == "auto":
        architecture = architecture_of(folder)
        may_be_half = retention.keeps("float16") and not (
            architecture and architecture.overflows_float16
        )
        is_enough = (
            retention.keeps(source_dtype) or getattr(torch, source_dtype) in model.computed_in
        )
        dtype = source_dtype if is_enough else "float16" if may_be_half else "float32"
    if asked != "auto" or dtype != source_dtype:
        kept = {*in_float32, *(model.original.untrained if asked == "auto" else ())}
        dtypes = {
            name: SAFETENSORS_CODES[dtype] if code in FLOATS and name not in kept else code
            for name, code in dtypes.items()
        }
    _write_weights(model, hf_tensors, folder, dtypes)
    _write_dtype(dtype, folder / "config.json")
    as_computed = dtype != "float32" and getattr(torch, dtype) in model.computed_in
    return dtype_advice(dtype, retention, as_computed)


def _float32_tensors(dtypes: dict[str, str], folder: Path) -> list[str]:
    """Returns the tensors that the family keeps in fp32 in a 16-bit model, if the source did."""
    architecture = architecture_of(folder)
    names = matching(dtypes, architecture.full_precision if architecture else ())
    return [name for name in names if dtypes[name] == "F32"]


def _write_dtype(dtype: str, file: Path) -> None:
    """Sets the dtype in config.json, which is the dtype that transformers loads the weights in."""

    def with_dtype(settings: Any) -> Any:
        """Returns the nested settings with every dtype that is set replaced by `dtype`."""
        if not isinstance(settings, dict):
            return settings
        return {
            key: dtype if value and key in ("dtype", "torch_dtype") else with_dtype(value)
            for key, value in settings.items()
        }

    config = read_json(file)
    if architecture_of(file.parent) and with_dtype(config) != config:
        write_json(file, with_dtype(config))


def _tensors_to_write(model: _ExportedModel, folder: Path) -> dict[str, HFTensor]:
    """Returns the tensors to write, laid out as in the source or else as on the Hub."""
    config, shapes, dtypes = model.config, model.shapes, model.dtypes
    if missing := sorted(weight_shapes(config).keys() - shapes.keys()):
        raise UserError(f"Cannot export: the source lacks the tensor {missing[0]}.")
    if model.original.shapes:
        from nemo_vlm.checkpoint.hf.converted import FileLayout  # slow to import

        return FileLayout(config, model.original.shapes).tensors_to_write()
    if not (architecture := architecture_of(folder)):
        if config.family != "composed":
            logging.getLogger(__name__).warning(
                f"transformers' {config.family} cannot express this architecture, so the export "
                "is in nemo-vlm's own form, which only model=auto loads."
            )
        return {name: HFTensor((name,), shape) for name, shape in shapes.items()}
    hf_tensors = hf_tensor_layout(config, architecture, architecture.roots_in(dtypes), shapes)
    hf_tensors |= placeholder_tensors(config, architecture)
    if OUTPUT in dtypes:  # a tied source may store the embedding twice
        hf_tensors.setdefault(OUTPUT, HFTensor((EMBEDDING,), shapes[EMBEDDING]))
    if (transposed := model.original.transposed) is None:
        transposed = transposed_experts(hf_tensors, architecture, None)
    return with_expert_layout(hf_tensors, dtypes, transposed)


def _write_weights(
    model: _ExportedModel, hf_tensors: dict[str, HFTensor], folder: Path, dtypes: dict[str, str]
) -> None:
    """Writes the safetensors shards, including the source's tensors that were not trained."""
    if (config := read_json(folder / "config.json")).pop("quantization_config", None):
        write_json(folder / "config.json", config)  # a 4-bit source is written dequantized
    # With no source, `dtypes` is keyed by nemo-vlm's weight names, not by the written names.
    floats = {code for code in dtypes.values() if code in FLOATS}
    default_dtype, untrained = floats.pop() if len(floats) == 1 else "F32", model.original.untrained
    shapes = {name: stored.shape for name, stored in hf_tensors.items()}
    shapes |= {name: files.shapes[name] for name, files in untrained.items()}
    read_once = lru_cache(maxsize=1)(model.read)  # one weight may give a tensor for each expert

    with progress("Exporting", len(shapes), "tensors") as advance:

        def read(name: str) -> Tensor:
            """Reads one Hugging Face tensor, and advances the progress bar."""
            advance(1)
            if name in untrained:
                return untrained[name].read(name)
            return hf_tensors[name].gather(read_once)

        write_shards(
            folder, shapes, {name: dtypes.get(name, default_dtype) for name in shapes}, read
        )


def _lossless_dtypes(weights: CheckpointWeights) -> dict[str, str]:
    """Returns safetensors dtypes that lose nothing. A custom connector may have integer buffers."""
    dtypes = {name: weights.dtype(name) for name in weights.shapes}
    return {
        name: "F32" if dtype in _HALF_DTYPES else DTYPE_NAMES[dtype]
        for name, dtype in dtypes.items()
    }


def _unrounded_reader(weights: CheckpointWeights) -> Callable[[str], Tensor]:
    """Returns a weight reader that undoes the run's 16-bit rounding of frozen weights.

    Such a weight is read from the pretrained source, if that is still available.
    """
    sources = weights.available_sources()

    def read(name: str) -> Tensor:
        """Reads a weight, preferring the pretrained one if they differ only by rounding."""
        weight, source = weights.read(name), sources.get(part_of(name))
        new_rows = weights.new_rows(name)  # these are in fp32, even in a 16-bit table
        dtype = weights.dtype(name) if new_rows else weight.dtype
        if dtype in _HALF_DTYPES and name in weights.saved and source and name in source.shapes:
            original = read_padded(source.read, source.shapes, weights.shapes, name)
            original = replace_rows(original, new_rows)
            if torch.equal(original.to(dtype), weight.to(dtype)):
                return original
        return weight

    return read


@contextmanager
def _replace_export(out: Path, record: dict[str, Any]) -> Iterator[Path]:
    """Yields a temporary folder that replaces `out` once it is complete and synced to disk."""
    unresolved, out = out.absolute(), out.resolve()
    check_export_folder(out)
    try:
        with atomic_write(out) as temporary:
            temporary.mkdir(parents=True)
            yield temporary
            _write_record(temporary, record)
            sync_tree(temporary)
            check_export_folder(
                out
            )  # again, because writing and syncing a large model takes minutes
            if unresolved.name == "hf" and _is_in_run_folder(unresolved):
                keep_earlier_export(unresolved)
    except OSError as error:
        raise UserError(
            f"Cannot write the export {out}: {error.strerror}. Free some space, or choose a new "
            "folder inside one that you can write to."
        ) from None


def _write_record(folder: Path, record: dict[str, Any]) -> None:
    """Writes the export record, which lists the files that a later export may replace."""
    files = sorted(file.name for file in folder.iterdir())
    write_json(folder / EXPORT_RECORD, with_version(record | {"files": files, REPLACEABLE: True}))
