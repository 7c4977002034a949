"""The `nemo-vlm-evaluate` command: it validates the settings, then launches the ranks."""

import shlex
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from nemo_vlm.checkpoint.pretrained.settings import inherited_data_settings, read_model_settings
from nemo_vlm.checkpoint.pretrained.sources import PretrainedModel, locate, read_json
from nemo_vlm.cli.app import command
from nemo_vlm.cli.held_out import check_split_settings
from nemo_vlm.cli.launcher.launch import launch
from nemo_vlm.cli.launcher.rank import Job
from nemo_vlm.config.compose import Composer
from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.files import as_dict, read_config
from nemo_vlm.config.hub import pinned_path
from nemo_vlm.config.overrides import quote
from nemo_vlm.config.parts import PARTS
from nemo_vlm.config.run import AnsweringConfig, DataConfig, DataSource, RunConfig
from nemo_vlm.config.schema import Settings
from nemo_vlm.config.spellings import section
from nemo_vlm.evaluation.endpoint.settings import EndpointOptions
from nemo_vlm.models.transformers.spec import PROCESSOR_KINDS
from nemo_vlm.parallel.importing import importing_megatron
from nemo_vlm.resolve import resolve

_TRAINING_RUN_FILES = ("run.json", "config.yaml", "checkpoints", ".lock")
_QUANTIZATION_KEYS = ("quantize", "quantize_parts", "int8_parts")
_MODEL_SPECIFIC_DATA_KEYS = (
    *("min_pixels", "max_pixels", "seq_length", "fps", "max_frames", "video_max_pixels"),
    *("video_max_tokens", "video_sampling", "box_format", "chat_template", "chat_template_kwargs"),
)


@dataclass(frozen=True)
class EvaluateOptions(EndpointOptions):
    """The keys that only `nemo-vlm-evaluate` has."""

    baseline: str | None = None  # a second model, to compare with

    def complete(self, settings: Settings) -> None:
        """Gives an evaluation of a server a model, whose settings say how to read the records.

        That is the baseline, so that both get its prompt. With none it is a tiny model that has
        room for any record. The model is never built.
        """
        model = settings["model"]
        if self.endpoint is None or model.get("pretrained") or model.get("family"):
            return
        if self.baseline:
            model["pretrained"] = self.baseline
            return
        require(
            (data := section(settings, "data")).get("val") or data.get("val_fraction"),
            "There is nothing to evaluate on. Add data.val=.",
        )
        model |= Composer("evaluate").settings(["model=perceiver_tiny"])["model"]
        data["seq_length"] = data.get("seq_length") or 2**20


@command("evaluate", EvaluateOptions)
def main(config: RunConfig, options: EvaluateOptions = EvaluateOptions()) -> int:
    """Score a model's answers. Writes metrics.jsonl, predictions.jsonl and answers.html.

    examples:
      nemo-vlm-evaluate model.pretrained=runs/mine data.val=val.jsonl run_dir=scores/mine
      nemo-vlm-evaluate model.pretrained=runs/mine/checkpoints/best data.val=val.jsonl
      nemo-vlm-evaluate model.pretrained=runs/mine data.train=all.jsonl data.val_fraction=0.1
      nemo-vlm-evaluate model.pretrained=runs/mine baseline=runs/earlier data.val=val.jsonl
      nemo-vlm-evaluate endpoint=http://localhost:8000/v1 baseline=runs/mine data.val=val.jsonl
      nemo-vlm-evaluate --multirun model.pretrained=runs/a,runs/b data.val=val.jsonl
    """
    return launch(*prepare(config, options))


def prepare(config: RunConfig, options: EvaluateOptions) -> tuple[RunConfig, Job]:
    """Validates an evaluation's settings, and returns its config and the job for its ranks."""
    if server := None if options.endpoint is None else options:
        server.check()
        require(
            not config.tools,
            "A server's tool calls are not run, so endpoint= cannot be used with generation.tools "
            "or generation.environment. Leave them out.",
        )
    else:
        require(
            options == EvaluateOptions(baseline=options.baseline),
            "The endpoint_* settings do nothing without a server. Add endpoint=URL.",
        )
    config = AnsweringConfig(**vars(config))
    _require_validation_data(config.data, config.model.pretrained)
    _check_output_folder(Path(config.run_dir))
    baseline = None if options.baseline is None else baseline_config(config, options.baseline)
    check_split_settings(config.model, config.data)
    if baseline:
        check_split_settings(baseline.model, baseline.data)
    return config, partial(_evaluate, baseline, server)


def baseline_config(config: RunConfig, model_name: str) -> RunConfig:
    """Returns the config that evaluates a baseline on the same records, with the same parallelism.

    A baseline that nemo-vlm trained keeps its own data settings, such as `data.max_pixels`, and so
    does one of another family. A published model of the same family uses those of the evaluated
    model.

    Args:
        config: The evaluation of the main model.
        model_name: The baseline's folder, or its name on the Hugging Face Hub.
    """
    require(model_name, "baseline is empty. Name a model, or leave it out.")
    settings = as_dict(config)
    main_model = settings["model"]
    settings["model"] = {
        key: main_model[key] for key in ("compile", "attention_backend", "merge_adapters")
    }
    settings["model"]["pretrained"] = model_name
    settings["strategy"]["pipeline_num_layers"] = None
    try:
        source = locate(model_name, weights=False)
        main_source = config.model.pretrained and locate(config.model.pretrained, weights=False)
        if main_source and main_source.folder.resolve() == source.folder.resolve():
            return config
        baseline_model = read_model_settings(source, "auto")["model"]
        family = main_model["family"]
        is_related = baseline_model.get("family") == family
        if main_source and is_related and config.model.uses_transformers:
            is_related = _model_type(source) == _model_type(main_source)
            settings["model"]["trust_remote_code"] = main_model["trust_remote_code"]
        if is_related and not inherited_data_settings(source, family):
            settings["model"] |= {key: main_model[key] for key in PROCESSOR_KINDS}
        else:
            settings["data"] = {
                key: value
                for key, value in settings["data"].items()
                if key not in _MODEL_SPECIFIC_DATA_KEYS
            }
        quantization = {key: main_model[key] for key in _QUANTIZATION_KEYS}
        # Quantization that the user set applies to both models. Otherwise each is quantized as it
        # was in training, and a baseline that was not quantized takes the main model's
        # quantization, because it might not fit in memory without it.
        if not baseline_model.get("quantize") or quantization != _default_quantization(
            config.model.pretrained
        ):
            settings["model"] |= quantization
        # A checkpoint must never choose which code is imported.
        if "_target_" in baseline_model.get("connector", {}):
            settings["model"]["connector"] = {"_target_": main_model["connector"].get("_target_")}
        baseline = resolve(settings, "evaluate")
    except UserError as error:
        raise UserError(f"baseline: {error}") from None
    # The baseline must read the same columns, not those inherited from its training run.
    data = replace(baseline.data, columns=config.data.columns)
    return replace(AnsweringConfig(**vars(baseline)), data=data)


def _model_type(source: PretrainedModel) -> str | None:
    return read_json(source.model_files / "config.json").get("model_type")


def _default_quantization(pretrained: str | None) -> dict[str, Any]:
    """Returns the quantization settings that a model has if the user sets none."""
    if not pretrained:
        return dict.fromkeys(_QUANTIZATION_KEYS)
    model = read_model_settings(locate(pretrained, weights=False), "auto")["model"]
    parts = list(model.get("quantize_parts", PARTS)) if model.get("quantize") else None
    return {key: model.get(key) for key in _QUANTIZATION_KEYS} | {"quantize_parts": parts}


def _require_validation_data(data: DataConfig, pretrained: str | None) -> None:
    """Raises a `UserError` if there is no validation data.

    A new model, or one trained on the built-in digits, needs none: it is evaluated on the digits.
    """
    source = locate(pretrained, weights=False) if pretrained else None
    if data.val or (data.train and data.val_fraction):
        return
    fix = "Add data.val=."
    if source and source.is_checkpoint:
        trained = read_config(source.folder / "config.yaml").data
        if trained.holds == "feedback" and trained.train:
            fix = "Add data.val=, with desirable answers only."
        elif trained.val or (trained.train and trained.val_fraction):
            overrides = _validation_overrides(trained)
            fix = f"Add data.val=, or for the run's own validation data: {overrides}"
        elif not trained.train and not data.train:
            return
    elif not source and not data.train:
        return
    raise UserError(f"There is nothing to evaluate on. {fix}")


def _validation_overrides(data: DataConfig) -> str:
    """Returns the shell-quoted overrides that select a run's validation data.

    The sources' mixing weights are left out, because they do not affect validation.
    """

    def format_sources(sources: tuple[DataSource, ...]) -> str:
        paths = ",".join(map(pinned_path, sources))
        return f"[{paths}]" if len(sources) > 1 else paths

    settings: dict[str, object] = {"val": format_sources(data.val)}
    if not data.val:
        settings = {"train": format_sources(data.train), "val_fraction": data.val_fraction}
    settings |= {"media_root": data.media_root, "encoding": data.encoding, "format": data.format}
    settings |= {"max_samples": data.max_samples, "ignore": data.ignore and quote([*data.ignore])}
    if data.holds == "pairs" and not data.columns.answer:
        settings["columns.answer"] = "chosen"
    return shlex.join(f"data.{key}={value}" for key, value in settings.items() if value)


def _check_output_folder(folder: Path) -> None:
    """Raises a `UserError` if anything but an earlier evaluation would be overwritten."""
    require(not folder.is_file(), f"run_dir: {folder} is a file. Give a folder.")
    require(
        not any((folder / name).exists() for name in _TRAINING_RUN_FILES),
        f"{folder} holds a training run, whose metrics.jsonl an evaluation would replace. "
        f"Use run_dir={folder / 'evaluation'}",
    )
    for name in ("metrics.jsonl", "skipped.jsonl"):
        require(
            not (folder / name).exists() or (folder / "predictions.jsonl").exists(),
            f"{folder / name} is not from an evaluation. Choose another run_dir.",
        )


def _evaluate(
    baseline: RunConfig | None, server: EndpointOptions | None, config: RunConfig
) -> None:
    """Imports and runs the evaluation on one rank."""
    with importing_megatron():
        from nemo_vlm.cli.evaluate_job import evaluate

    evaluate(config, baseline, server)
