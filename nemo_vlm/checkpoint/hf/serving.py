"""Builds the commands and advice for serving an export with settings its files cannot store."""

import json
import math
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from nemo_vlm.checkpoint.hf.rounding import UpdateRetention
from nemo_vlm.checkpoint.pretrained.sources import ADAPTER_CONFIG, read_json
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.config.run import DataConfig
from nemo_vlm.models.architecture import Architecture
from nemo_vlm.models.registry import RULES, family_architecture, media_rules

_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # what --max-lora-rank accepts
_LLAVA_ENCODERS_OF_SERVERS = ("clip_vision_model", "siglip_vision_model")


def dtype_advice(dtype: str, retention: UpdateRetention, as_computed: bool) -> str:
    """Returns a message that says how much of the training update the export's dtype keeps.

    Args:
        dtype: The export's dtype.
        retention: The fraction of the update that each 16-bit dtype keeps.
        as_computed: Whether the run's forward passes used exactly these rounded weights.
    """
    kept = f"The weights are {dtype}, which keeps {retention.describe(dtype)} of the update."
    if as_computed:
        return f"{kept} The run computed with these. dtype=float32 exports its master weights."
    if not retention.keeps(dtype):
        return f"{kept} The model may answer worse than it was scored: dtype=float32 keeps it all."
    if dtype != "float32" or retention.keeps("bfloat16"):
        return kept
    halves = (
        f"bfloat16 would keep {retention.describe('bfloat16')}, "
        f"and float16 {retention.describe('float16')}."
    )
    return f"{kept} {halves}\nA server rounds to 16 bits unless it gets --dtype float32."


def stored_dtype(folder: Path) -> str:
    """Returns the dtype in a folder's config.json, or "auto" if it names none."""
    stored = read_json(folder / "config.json")
    return stored.get("dtype") or stored.get("torch_dtype") or "auto"


def server_commands(name: str, folder: Path, model: ModelConfig, data: DataConfig) -> str:
    """Returns the commands that serve an export with the run's length and video limits.

    Image limits need no flag: they are in the processor's files, which every server reads.

    Args:
        name: The path or Hub id that the commands name.
        folder: The export.
        model: The model's config.
        data: The data settings of the run that trained it.
    """
    dtype = stored_dtype(folder)
    video = _video_flags(model, data) if RULES[model.family].has_video_processor else {}
    frames = {"do_sample_frames": True, "num_frames": None}  # or transformers takes 32
    frames = frames if RULES[model.family].has_video_processor else {}
    needs_16_bits = not all(spec.serves_in_float32 for spec in model.sublayers)
    engine_dtype = "float16" if needs_16_bits and dtype == "float32" else dtype

    def command(program: str, dtype: str, length_flag: str, flags: list[str]) -> str:
        """Formats the command line that starts one inference server."""
        arguments = [name, "--dtype", dtype, length_flag, _max_length(model, data), *flags]
        return f"  {program} {shlex.join(arguments)}"

    kwargs = _json_flag("--chat-template-kwargs", frames)
    stored = read_json(folder / "config.json")
    if model.family == "composed" and stored.get("auto_map"):
        return "\n".join([*_remote_code_advice(name), *_request_advice(data)])
    if model.family == "composed" and (reason := _why_only_transformers(stored)):
        line = command("transformers serve", dtype, "--max-model-len", [])
        lines = ["To serve it as it was trained, run:", line, f"vLLM and SGLang {reason}."]
        return "\n".join([*lines, *_request_advice(data)])
    lines = [
        "To serve it as it was trained, run one of:",
        command("transformers serve", dtype, "--max-model-len", kwargs),
        command("vllm serve", engine_dtype, "--max-model-len", video.get("vLLM", [])),
        command(
            "sglang serve --model-path", engine_dtype, "--context-length", video.get("SGLang", [])
        ),
    ]
    if engine_dtype != dtype:
        lines.append("vLLM and SGLang have no float32 for this family, so they round the weights.")
    return "\n".join([*lines, *_request_advice(data)])


def _remote_code_advice(name: str) -> list[str]:
    """Returns how to load a model with its own code. `transformers serve` cannot load one."""
    arguments = f"({name!r}, trust_remote_code=True)"
    return [
        "Load it in Python, where it needs only transformers:",
        f"  model = transformers.AutoModelForImageTextToText.from_pretrained{arguments}",
        f"  processor = transformers.AutoProcessor.from_pretrained{arguments}",
    ]


def _why_only_transformers(config: dict[str, Any]) -> str | None:
    """Returns why other servers cannot serve a composed LLaVA, as words to follow their names."""
    vision = config.get("vision_config", {})
    if vision.get("model_type") not in _LLAVA_ENCODERS_OF_SERVERS:
        return "do not support this vision encoder in a LLaVA"
    if vision.get("tie_last_hidden_states"):
        return (
            "may skip the vision encoder's final norm, and answer wrongly. To use them, train "
            "with model.vision.final_norm=false"
        )
    return None


def adapter_advice(
    folder: Path, model: ModelConfig, data: DataConfig, resize_to: int | None
) -> str:
    """Returns how to load an adapter, and how to serve it if vLLM supports it.

    Args:
        folder: The adapter.
        model: The model's config.
        data: The data settings of the run that trained it.
        resize_to: The number of rows that the embedding needs, if the base model has fewer.
    """
    config, path = read_json(folder / ADAPTER_CONFIG), repr(str(folder))
    base = config["base_model_name_or_path"]
    lines = [
        "Load it in Python:",
        f"  base = transformers.AutoModelForImageTextToText.from_pretrained({base!r})",
        *([f"  base.resize_token_embeddings({resize_to})"] if resize_to else []),
        f"  base.generation_config = transformers.GenerationConfig.from_pretrained({path})",
        f"  model = peft.PeftModel.from_pretrained(base, {path})",
        f"  processor = transformers.AutoProcessor.from_pretrained({path})",
    ]
    rank = max([config["r"], *config["rank_pattern"].values()])
    if reason := _why_vllm_fails(config, rank, family_architecture(model.family)):
        lines.append(f"vLLM {reason}, so serve a merged export.")
    else:
        max_rank = next(allowed for allowed in _VLLM_RANKS if allowed >= rank)
        command = ["vllm", "serve", base, "--enable-lora", "--max-lora-rank", str(max_rank)]
        command += [
            "--max-model-len",
            _max_length(model, data),
            *_processor_flags(model, data),
        ]
        command += ["--generation-config", str(folder), "--lora-modules", f"tuned={folder}"]
        if (template := folder / "chat_template.jinja").is_file():
            command += ["--chat-template", str(template)]
        lines += ['Or serve it, and ask for the model "tuned":', f"  {shlex.join(command)}"]
    return "\n".join([*lines, *_request_advice(data)])


def _why_vllm_fails(adapter: dict[str, Any], rank: int, architecture: Architecture) -> str | None:
    """Returns why vLLM cannot serve the adapter, as words to follow "vLLM", or None."""
    experts = {name.rpartition(".")[2] for name in adapter.get("target_parameters", ())}
    decoder = architecture.module_roots.get("text")
    if decoder is None:
        return "supports adapters only for some architectures"
    if adapter["modules_to_save"]:
        return "does not support an adapter with parts that were trained in full"
    if adapter.get("trainable_token_indices"):
        return "does not load an adapter's rows for new tokens"
    if not all(name.startswith(decoder) for name in adapter["target_modules"]):
        return "ignores adapters outside the decoder"
    if experts and architecture.vllm_expert_lora_error:
        return architecture.vllm_expert_lora_error
    if len(experts) == 1:
        return "needs adapters on both of the experts' projections"
    return f"supports only ranks up to {_VLLM_RANKS[-1]}" if rank > _VLLM_RANKS[-1] else None


def _processor_flags(model: ModelConfig, data: DataConfig) -> list[str]:
    """Returns vLLM's flags for the run's media limits. vLLM uses the base model's processor."""
    writer = family_architecture(model.family).writer
    assert writer
    budget = writer.budgets(model, data)["image_processor"]
    budget.pop("video_sampling", None)
    if "max_pixels" in budget:
        del budget["size"]  # it duplicates the pixel limits
    has_video = RULES[model.family].has_video_processor
    video = _video_flags(model, data) if has_video else {}
    return [*_json_flag("--mm-processor-kwargs", budget), *video.get("vLLM", [])]


def _max_length(model: ModelConfig, data: DataConfig) -> str:
    return str(min(data.seq_length, model.decoder.max_position_embeddings or math.inf))


def _json_flag(name: str, settings: dict[str, Any]) -> list[str]:
    return [name, json.dumps(settings)] if settings else []


def _request_advice(data: DataConfig) -> list[str]:
    """Returns a reminder of the run's `data.prompt`, if it has one."""
    prompt = json.dumps(data.prompt, ensure_ascii=False)
    return [f"Requests need its prompt: {prompt}"] if data.prompt else []


def video_advice(model: ModelConfig, data: DataConfig) -> str:
    """Returns the flags that sample video as in training, or "" if servers take no video."""
    if not RULES[model.family].has_video_processor:
        return ""
    lines = [
        "To sample video as in training:",
        "  transformers  call the processor with do_sample_frames=True",
        *(f"  {name:14}{shlex.join(flag)}" for name, flag in _video_flags(model, data).items()),
    ]
    if data.video_sampling == "fill":
        lines.append(
            "This run has data.video_sampling=fill, so some videos will still get different frames."
        )
    return "\n".join(lines)


def _video_flags(model: ModelConfig, data: DataConfig) -> dict[str, list[str]]:
    return media_rules(model, replace(data, video_sampling="processor")).server_video_flags()
