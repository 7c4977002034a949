"""Writes a checkpoint's `assets/` folder: the tokenizer, chat template and model config files.

These are all the files of an export but its weights, so a checkpoint can be exported on its own.
"""

import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from nemo_vlm.checkpoint.hf.composed import template_prelude, write_for_transformers
from nemo_vlm.checkpoint.hf.new_tokens import write_vocab_size
from nemo_vlm.checkpoint.hf.safetensors_io import write_json
from nemo_vlm.checkpoint.hf.source_format import UNTRAINED, SourceFormat, find_source_format
from nemo_vlm.checkpoint.hf.weights import describe_origin, find_sources
from nemo_vlm.checkpoint.pretrained.agreement import check_matches_checkpoint
from nemo_vlm.checkpoint.pretrained.lineage import ORIGIN
from nemo_vlm.checkpoint.pretrained.settings import run_settings
from nemo_vlm.checkpoint.pretrained.sources import read_json
from nemo_vlm.config.errors import UserError
from nemo_vlm.config.files import overlay
from nemo_vlm.config.migrations import with_version
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.config.parts import Part
from nemo_vlm.config.run import DataConfig, GenerationConfig, RunConfig
from nemo_vlm.config.schema import build
from nemo_vlm.data.encoding.tokenizer import Tokenizer, load_tokenizer
from nemo_vlm.models.architecture import Architecture, Files, HFConfigWriter
from nemo_vlm.models.hf_config import HFConfig
from nemo_vlm.models.image_processor import PROCESSOR_FILES
from nemo_vlm.models.registry import COMPOSED_TYPE, architecture_of, family_architecture
from nemo_vlm.models.transformers.spec import processor_settings, text_section
from nemo_vlm.models.transformers.tying import stores_two_tables

MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "processor_config.json",
    *PROCESSOR_FILES.values(),
)
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
TOKENIZER_FILES = (
    *_TEMPLATE_FILES,
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "tokenizer.model"),
)
_DECODING_KEYS = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "num_beams"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "no_repeat_ngram_size"),
)


def write_assets(
    config: RunConfig,
    tokenizer: Tokenizer,
    folder: Path,
    original_locations: dict[Part, Any] | None = None,
) -> None:
    """Writes a run's tokenizer, model configs and origin.json into `folder`.

    Args:
        config: The run's config.
        tokenizer: The run's tokenizer, with its chat template.
        folder: The folder to write into, which is created if needed.
        original_locations: For each part whose base model `config` names by the run's private
            copy, the entry of origin.json that says where the original was.
    """
    folder.mkdir(parents=True, exist_ok=True)
    sources = find_sources(config.model)
    source = sources.get("connector")  # only a complete model has a connector
    # A composed model's checkpoints are in our own format. Only its export is converted.
    if source and (config.model.family == "composed" or not architecture_of(source.model_files)):
        source = None
    is_sources = config.model.tokenizer == config.model.pretrained or config.model.uses_transformers
    if source and is_sources and not config.model.add_tokens:
        # Its files are copied byte for byte, so that older versions of transformers read them.
        copy_files(source.assets, folder, TOKENIZER_FILES)
        _write_template(tokenizer.template.source, folder)
    else:
        tokenizer.save(folder)
    if source:
        copy_files(source.model_files, folder, MODEL_FILES)
        write_vocab_size(config.model, folder)
        if config.model.uses_transformers:
            _write_untied(source.model_files, folder)
    else:
        for name, content in _generate_config_files(config, tokenizer).items():
            saved = read_json(folder / name) if name in TOKENIZER_FILES else {}
            write_json(folder / name, content | saved)
    _write_run_settings(config, tokenizer, folder)
    origin = describe_origin(sources, with_fingerprint=config.saves_only_trained)
    origin["sources"] |= original_locations or {}
    original = find_source_format(source, config.model) if source else SourceFormat()
    origin |= {"dtypes": original.dtypes, "transposed": original.transposed}
    origin |= {"shapes": original.shapes} if original.shapes else {}
    write_json(folder / ORIGIN, with_version(origin | {"untrained": len(original.untrained)}))
    if original.untrained and not config.saves_only_trained:
        original.write_untrained(folder / UNTRAINED)


def copy_assets(checkpoint: Path, config: RunConfig, folder: Path) -> None:
    """Copies a checkpoint's assets into the export `folder`, and adds the run's serving settings.

    Those are its media limits, stop tokens, system prompt and sampling. All are written here, as
    the assets of older checkpoints lack some.
    """
    copy_files(checkpoint / "assets", folder, (*MODEL_FILES, *TOKENIZER_FILES))
    if config.model.tokenizer != "bytes":
        config = replace(config, model=replace(config.model, tokenizer=str(checkpoint.resolve())))
    tokenizer = load_tokenizer(config.model, config.data)
    _write_run_settings(config, tokenizer, folder)
    _write_sampling(config.generation, folder / "generation_config.json")
    prelude = ""
    if config.model.family == "composed":
        write_for_transformers(config, tokenizer, folder)
        prelude = template_prelude(tokenizer)
    _write_template(tokenizer.template.source_for_export(config.data.system, prelude), folder)


def copy_files(source: Path, folder: Path, names: Iterable[str]) -> None:
    """Copies the files with these `names` from `source` into `folder`, and skips missing ones.

    A config.json that names the model's own code takes that code along.
    """
    names = set(names)
    if "config.json" in names and read_json(source / "config.json").get("auto_map"):
        names.update(file.name for kind in ("*.py", "*.model") for file in source.glob(kind))
    for name in names:
        if (source / name).is_file():
            shutil.copyfile(source / name, folder / name)


def _write_untied(source: Path, folder: Path) -> None:
    """Makes config.json say what only the source's weights did: that its two tables differ."""
    if stores_two_tables(source):
        config = read_json(folder / "config.json")
        config["tie_word_embeddings"] = text_section(config)["tie_word_embeddings"] = False
        write_json(folder / "config.json", config)


def _write_template(template: str, folder: Path) -> None:
    """Writes the chat template into each file of `folder` where transformers may look for one."""
    file = folder / "chat_template.jinja"
    json_files = [folder / name for name in ("chat_template.json", "tokenizer_config.json")]
    stored = {
        path: content for path in json_files if (content := read_json(path)).get("chat_template")
    }
    templates = [file.read_text(encoding="utf-8-sig")] if file.is_file() else []
    templates += [content["chat_template"] for content in stored.values()]
    if templates[:1] == [template]:  # a processor uses the first of them
        return
    file.write_text(template, encoding="utf-8")
    for path, content in stored.items():
        write_json(path, content | {"chat_template": template})


def _write_sampling(settings: GenerationConfig, file: Path) -> None:
    """Replaces the source's sampling and penalties with the run's, which are greedy by default."""
    kept = {key: value for key, value in read_json(file).items() if key not in _DECODING_KEYS}
    sampling: dict[str, Any] = {"top_k": 1}  # servers never read do_sample
    if settings.temperature:
        sampling = {key: getattr(settings, key) for key in ("temperature", "top_p", "top_k")}
    kept.pop("_from_model_config", None)  # with it, transformers would prefer config.json
    write_json(file, kept | {"do_sample": True} | sampling)


def _generate_config_files(config: RunConfig, tokenizer: Tokenizer) -> Files:
    """Returns config files in transformers' format if it can describe the model, else in ours."""
    model, stops = config.model, list(tokenizer.stop_ids)
    generation: Files = {"generation_config.json": {"eos_token_id": stops}}
    if model.family != "composed":
        architecture = family_architecture(model.family)
        writer = architecture.writer
        assert writer, "every family has one; only the parts of composed models do not"
        files = {"config.json": writer.config(model, tokenizer.vocabulary())}
        files |= writer.processors(model)
        if _reads_back_as(files, architecture, model):
            return files | generation
    native = {"model_type": COMPOSED_TYPE, "model": run_settings(config)["model"]}
    return {"config.json": with_version(native)} | generation


def _reads_back_as(files: Files, architecture: Architecture, model: ModelConfig) -> bool:
    """Returns whether the files read back as this model.

    Overrides can give a preset features that transformers' model of that family lacks.
    """
    config, processor = (
        HFConfig(Path(name), files[name]) for name in ("config.json", "preprocessor_config.json")
    )
    try:
        read_back = build(ModelConfig, architecture.read(config, processor)["model"])
        if read_back.connector.type != model.connector.type:
            return False
        check_matches_checkpoint(replace(model, pretrained="itself"), read_back)
    except UserError:
        return False
    return True


def _write_run_settings(config: RunConfig, tokenizer: Tokenizer, folder: Path) -> None:
    """Updates the config files in `folder` with the run's media limits and stop tokens."""
    if config.model.uses_transformers:
        _write_processor_settings(config.model, config.data, folder)
    elif (architecture := architecture_of(folder)) and architecture.writer:
        _write_media_limits(config.model, config.data, architecture.writer, folder)
    _write_stop_tokens(tokenizer, folder)


def _write_stop_tokens(tokenizer: Tokenizer, folder: Path) -> None:
    """Adds the end-of-turn stop tokens, as a base model stops only at the end of a document."""
    file, model = folder / "generation_config.json", read_json(folder / "config.json")
    # Without this file transformers takes the ids from config.json.
    sections = model.get("text_config") or {}, model
    keys = ("bos_token_id", "eos_token_id", "pad_token_id")
    settings = read_json(file) or {
        key: section[key] for section in sections for key in keys if section.get(key) is not None
    }
    eos_ids = settings.get("eos_token_id")
    if not isinstance(eos_ids, list):
        eos_ids = [] if eos_ids is None else [eos_ids]
    missing = [token for token in tokenizer.stop_ids if token not in eos_ids]
    if missing or not file.is_file():
        settings.pop("_from_model_config", None)  # with it, transformers would prefer config.json
        write_json(file, settings | {"eos_token_id": eos_ids + missing})


def _write_processor_settings(model: ModelConfig, data: DataConfig, folder: Path) -> None:
    """Writes the run's changes to the processors' settings into each file that has them."""
    shared = read_json(shared_file := folder / "processor_config.json")
    for processor, changes in processor_settings(model, data).items():
        if processor in shared:
            shared[processor] = overlay(shared[processor], changes)
            write_json(shared_file, shared)
        file = folder / PROCESSOR_FILES[processor]
        if processor not in shared or file.is_file():
            # An old checkpoint's video processor reads the image processor's file.
            stored = read_json(file) or read_json(folder / PROCESSOR_FILES["image_processor"])
            write_json(file, overlay(stored, changes))


def _write_media_limits(
    model: ModelConfig, data: DataConfig, writer: HFConfigWriter, folder: Path
) -> None:
    """Writes the pixel and frame limits into every processor config, as tools read any of them."""
    shared = read_json(folder / "processor_config.json")
    for processor, changes in writer.budgets(model, data).items():
        file = folder / PROCESSOR_FILES[processor]
        if processor in shared:
            shared[processor] |= changes
            write_json(folder / "processor_config.json", shared)
        if processor not in shared or file.is_file():
            write_json(file, (read_json(file) or writer.processors(model)[file.name]) | changes)
