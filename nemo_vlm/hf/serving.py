"""Words the advice for serving an export, about settings that its files cannot carry."""

import json
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from nemo_vlm.config.model import ModelConfig
from nemo_vlm.config.run import DataConfig
from nemo_vlm.families.media.qwen import Qwen2Rules
from nemo_vlm.families.registry import RULES, media_rules
from nemo_vlm.families.sources import read_json
from nemo_vlm.hf.rounding import Survival


def dtype_advice(dtype: str, survival: Survival, as_computed: bool) -> str:
    """Returns dtype advice. `as_computed` means the run's forward passes used these weights."""
    kept = f"The weights are {dtype}, which keeps {survival.in_words(dtype)} of the update."
    if as_computed:
        return f"{kept} They are those that the run computed with; dtype=float32 has its masters."
    if not survival.keeps(dtype):
        return f"{kept} The model may answer worse than it was scored: dtype=float32 keeps it all."
    if dtype != "float32" or survival.keeps("bfloat16"):
        return kept
    halves = (
        f"bfloat16 would keep {survival.in_words('bfloat16')}, "
        f"and float16 {survival.in_words('float16')}."
    )
    return (
        f"{kept} {halves}\nServers round to 16 bits unless they are told: give vLLM or SGLang "
        "--dtype float32, at twice the memory. A LoRA loses nothing as an adapter (merge=false)."
    )


def server_commands(name: str, folder: Path, model: ModelConfig, data: DataConfig) -> str:
    """Returns the commands that serve the export in `folder`, as `name`, with training's budgets.

    Those of images are in its processor's files, which every server reads.
    """
    stored = read_json(folder / "config.json")
    dtype = stored.get("dtype") or stored.get("torch_dtype") or "auto"
    length = min(data.seq_length, model.decoder.max_position_embeddings or data.seq_length)
    variables, frames = data.chat_template_kwargs, {}
    video: dict[str, list[str]] = {}
    if RULES[model.family].has_video_processor:
        frames = {"do_sample_frames": True, "num_frames": None}  # or transformers takes 32
        video = _video_flags(model, data)

    def flag(name: str, settings: dict[str, Any]) -> list[str]:
        return [name, json.dumps(settings)] if settings else []

    def command(program: str, limit: str, flags: list[str]) -> str:
        return f"  {program} {shlex.join([name, '--dtype', dtype, limit, str(length), *flags])}"

    kwargs = flag("--chat-template-kwargs", frames | variables)
    defaults = flag("--default-chat-template-kwargs", variables)
    vllm, sglang = defaults + video.get("vLLM", []), defaults + video.get("SGLang", [])
    lines = [
        "To serve it as it was trained, run one of:",
        command("transformers serve", "--max-model-len", kwargs),
        command("vllm serve", "--max-model-len", vllm),
        command("sglang serve --model-path", "--context-length", sglang),
    ]
    texts = {"system turn": data.system, "prompt": data.prompt}
    for what, text in texts.items():
        if text:
            lines.append(f"Requests need its {what}: {json.dumps(text, ensure_ascii=False)}")
    return "\n".join(lines)


def input_advice(model: ModelConfig, data: DataConfig) -> str:
    """Returns what a server must be told, to give the model its inputs as training did."""
    return "\n".join(filter(None, (template_advice(data), video_advice(model, data))))


def template_advice(data: DataConfig) -> str:
    if not (variables := data.chat_template_kwargs):
        return ""
    keywords = ", ".join(f"{name}={value!r}" for name, value in variables.items())
    return (
        "To write prompts as in training:\n"
        f"  transformers  call apply_chat_template with {keywords}\n"
        f'  vLLM, SGLang  add "chat_template_kwargs": {json.dumps(variables)} to each request'
    )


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
            "This run has data.video_sampling=fill, so some videos will still get other frames."
        )
    return "\n".join(lines)


def _video_flags(model: ModelConfig, data: DataConfig) -> dict[str, list[str]]:
    rules = media_rules(model, replace(data, video_sampling="processor"))
    if not isinstance(rules, Qwen2Rules):
        return {}
    limits = rules.video_limits
    frames = {"fps": rules.data.fps, "max_frames": limits.max_frames}
    pixels = {
        "min_pixels": limits.min_pixels,
        "max_pixels": limits.max_pixels,
        "total_pixels": limits.tokens * rules.multiple**2,
    }
    return {
        "vLLM": ["--media-io-kwargs", json.dumps({"video": frames})],
        "SGLang": ["--mm-process-config", json.dumps({"video": frames | pixels})],
    }
