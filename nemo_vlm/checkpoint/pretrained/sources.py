"""Finds the folder that a `pretrained` setting names, and downloads it if it is a hub id."""

import json
import re
import shlex
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.migrations import upgrade_export_record
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.config.schema import nearest

WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
EXPORT_RECORD = "nemo_vlm.json"  # in our exports: their files, and training's data settings
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILE = "adapter_model.safetensors"
ADAPTERS_BASE = "base"  # in our export of an adapter, if no other folder holds its base model

# The files to download besides weights: never code, pickles or subfolders such as onnx/.
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", ADAPTER_FILE]
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class ModelNotFound(UserError):
    """Reports that a `pretrained` setting names no model."""


class NotOnHub(ModelNotFound):
    """Reports that a model's files could not be downloaded from the hub."""


@dataclass(frozen=True)
class PretrainedModel:
    """Describes where a model's files are: a Hugging Face folder, an adapter or a checkpoint."""

    name: str  # the hub id or path, as the user typed it
    folder: Path
    is_checkpoint: bool = False  # a training checkpoint of ours, not a Hugging Face folder
    is_hub: bool = False  # `name` is a hub id, and `folder` is in the hub's cache
    base: "PretrainedModel | None" = None  # the model that a PEFT adapter folder adapts

    @property
    def assets(self) -> Path:
        """Returns the folder with the tokenizer's files, which for an adapter may be its base's."""
        if self.base and not (self.folder / "tokenizer_config.json").is_file():
            return self.base.assets
        return self.folder / "assets" if self.is_checkpoint else self.folder

    @property
    def model_files(self) -> Path:
        """Returns the folder with config.json and the processors' files."""
        return (self.base or self).assets

    @property
    def is_transient(self) -> bool:
        """Returns whether a training run wrote the model, and so may later prune or replace it."""
        is_export = (self.folder / EXPORT_RECORD).is_file()
        return not self.is_hub and (self.is_checkpoint or is_export or bool(self.base))

    @property
    def address(self) -> str:
        """Returns the hub id or the absolute folder, which later saves of a run do not redirect."""
        return self.name if self.is_hub else str(self.folder.resolve())


def locate(name: str, weights: bool = True) -> PretrainedModel:
    """Finds the model called `name`, and the base model too if it is an adapter.

    Args:
        name: A hub id, or the folder of a model, an adapter, a checkpoint or a run. A run
            stands for its newest checkpoint.
        weights: Whether a download from the hub includes the weights, or only the small files.
    """
    source = _locate_without_base(name, weights)
    if _is_adapter(source.folder):
        return replace(source, base=_locate_adapter_base(source, weights))
    return source


def locate_model_files(model: ModelConfig, assets: bool = False) -> Path:
    """Returns the folder with `model.pretrained`'s config.json, and any code that it may run.

    With `assets`, an adapter's own folder is preferred if it has a tokenizer.
    """
    source = locate(str(model.pretrained), weights=False)
    whole = source.base or source
    if model.trust_remote_code and whole.is_hub and not any(whole.folder.glob("*.py")):
        from huggingface_hub import snapshot_download

        snapshot_download(whole.name, revision=whole.folder.name, allow_patterns=["*.py"])
    return source.assets if assets else source.model_files


def base_copy_path(beside: Path, fingerprint: str, part: str | None = None) -> Path:
    """Returns the folder in which a run keeps its copy of a base model.

    Args:
        beside: Any path directly inside the run's `checkpoints/` folder.
        fingerprint: The hash of the base model's weights.
        part: For a composed model, which has a copy for each part, the part. Otherwise None.
    """
    return beside.resolve().with_name("-".join(filter(None, ("base", fingerprint[:12], part))))


def _locate_without_base(name: str, weights: bool) -> PretrainedModel:
    """Finds the folder or hub model called `name`, but not an adapter's base model."""
    path = Path(name).expanduser()
    if path.is_dir():
        return _locate_in_folder(name, path)
    if path.exists():
        raise UserError(f"{name} is a file. Name the model's folder: {path.parent}")
    if path.name == "best" and any(path.parent.glob("step-*")):
        raise ModelNotFound(
            f"There is no {path}: a run keeps a best checkpoint only if it validates. "
            "Name the run's folder for its newest."
        )
    if not _HUB_ID.fullmatch(name):
        raise ModelNotFound(
            f"There is no folder {path.absolute()}. Name a Hugging Face folder, a run folder, "
            "a checkpoint folder or a hub id such as HuggingFaceTB/SmolVLM-256M-Instruct."
        )
    if folder := _find_in_hub_cache(name):
        return PretrainedModel(name, folder, is_hub=True)
    if path.parent.is_dir():
        match = nearest(path.name, (other.name for other in path.parent.glob("*/")))
        fix = f"Did you mean {path.with_name(match)}?" if match else "Check its name."
        raise ModelNotFound(
            f"There is no folder {path.absolute()}. {fix} If it is a hub id, the folder "
            f"{path.parent} hides it: first run `hf download {name}`."
        )
    return PretrainedModel(name, _download(name, weights), is_hub=True)


def how_to_resume_without_base(run_dir: Path, parts: Iterable[str]) -> str:
    """Returns advice on resuming a full fine-tune whose base model is gone.

    `parts` are the parts that have a separate `model.<part>.pretrained` setting.
    """
    overrides = [f"model.{key}={shlex.quote(str(run_dir))}" for key in ("pretrained", "tokenizer")]
    overrides += [f"model.{part}.pretrained=null" for part in parts]
    return (
        f"This run's checkpoints hold every weight, so it also resumes with {' '.join(overrides)}"
    )


def newest_checkpoint(run_dir: Path) -> Path | None:
    """Returns the checkpoint with the highest step in a run folder or its `checkpoints/`."""
    steps = {
        int(match[1]): folder
        for folder in (*run_dir.glob("checkpoints/step-*"), *run_dir.glob("step-*"))
        if (match := re.fullmatch(r"step-(\d+)", folder.name))
    }
    return steps[max(steps)] if steps else None


def read_json(file: Path) -> dict[str, Any]:
    """Returns the object in one of a model's JSON files, or {} if there is no such file."""
    if not file.is_file():
        return {}
    try:
        content = json.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"{file} cannot be read ({error}). Copy or download it again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{file} does not hold a JSON object. Copy or download it again.")
    return content


def read_export_record(folder: Path, family: str | None = None) -> dict[str, Any]:
    """Returns the nemo_vlm.json of one of our exports, or {} for any other folder.

    Pass the model's `family` if you use the record's data settings.
    """
    record = read_json(file := folder / EXPORT_RECORD)
    return upgrade_export_record(record, file, family) if record else {}


def read_headers(file: Path) -> dict[str, tuple[tuple[int, ...], str]]:
    """Returns the shape and dtype of each tensor in a safetensors file, and reads no tensor."""
    try:
        with safe_open(file, "np") as stream:
            headers = {name: stream.get_slice(name) for name in stream.keys()}  # noqa: SIM118
            return {name: (tuple(h.get_shape()), h.get_dtype()) for name, h in headers.items()}
    except (SafetensorError, OSError) as error:
        raise UserError(
            f"{file} is cut short or damaged ({error}). Copy or download it again."
        ) from None


def _is_adapter(folder: Path) -> bool:
    has_weights = any((folder / name).is_file() for name in (WEIGHTS_FILE, WEIGHTS_INDEX))
    return (folder / ADAPTER_CONFIG).is_file() and not has_weights


def _locate_adapter_base(adapter: PretrainedModel, weights: bool) -> PretrainedModel:
    """Returns an adapter's base model: a copy that we stored, or else the one in its config."""
    folder, file = adapter.folder, adapter.folder / ADAPTER_CONFIG
    if fingerprint := read_export_record(folder).get("base_fingerprint"):
        for nearby in (folder / ADAPTERS_BASE, base_copy_path(folder, fingerprint)):
            if nearby.is_dir():
                return PretrainedModel(str(nearby), nearby)
    name = read_json(file).get("base_model_name_or_path")
    try:
        base = _locate_without_base(name, weights) if name and isinstance(name, str) else None
    except ModelNotFound:
        base = None
    if not base or base.is_checkpoint or _is_adapter(base.folder):
        raise ModelNotFound(
            f"{adapter.name} is a PEFT adapter, and its base model ({name or 'not named'}) "
            f"cannot be found. Set base_model_name_or_path in {file} to its folder or hub id."
        )
    return base


def _locate_in_folder(name: str, path: Path) -> PretrainedModel:
    """Returns the model in an existing folder, whose kind is detected from its files."""
    if (path / "config.json").is_file() or (path / ADAPTER_CONFIG).is_file():
        return PretrainedModel(name, path)
    if (path / "manifest.json").is_file() or (path / "assets").is_dir():
        return PretrainedModel(name, path, is_checkpoint=True)
    if checkpoint := newest_checkpoint(path):
        return PretrainedModel(name, checkpoint, is_checkpoint=True)
    if (path / "config.yaml").is_file():
        raise UserError(f"The run in {path} has saved no checkpoint yet. Train it further first.")
    if (path / "tokenizer.json").is_file():  # enough for model.tokenizer
        return PretrainedModel(name, path)
    raise UserError(
        f"{path} has neither config.json nor checkpoints/step-N. "
        "Name a Hugging Face folder, a run folder or a checkpoint folder."
    )


@cache
def _download(repository: str, weights: bool) -> Path:
    """Downloads a hub model, with or without its weights, and returns its folder."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    patterns = _SMALL_FILES + (["model*.safetensors"] if weights else [])
    try:
        with nullcontext() if weights else disable_progress_bars():
            folder = snapshot_download(repository, allow_patterns=patterns, ignore_patterns=["*/*"])
    except Exception as error:  # the hub client raises its HTTP library's errors too
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise NotOnHub(
            f"{repository} is not a folder here, and it could not be downloaded from the hub "
            f"({cause}). Check the name, the network and `hf auth login`, or name a local folder."
        ) from None
    return Path(folder)


@cache
def _find_in_hub_cache(repository: str) -> Path | None:
    """Returns a complete copy from the hub's cache, if any, so a resumed run keeps its revision.

    transformers fetches only the files of the class that it loads, so a copy may lack the rest.
    """
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(repository, "config.json")
    except ValueError:  # not a name that the hub allows
        return None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    shards = set(read_json(folder / WEIGHTS_INDEX).get("weight_map", {}).values())
    needed, settings = [[name] for name in shards or [WEIGHTS_FILE]], read_json(Path(config))
    is_only_vision = "patch_size" in settings and not {"vocab_size", "text_config"} & {*settings}
    if not is_only_vision:
        needed.append(["tokenizer_config.json"])
    if is_only_vision or "vision_config" in settings:
        needed.append(["preprocessor_config.json", "processor_config.json"])
    is_complete = all(
        any((folder / name).is_file() for name in alternatives) for alternatives in needed
    )
    return folder if is_complete else None
