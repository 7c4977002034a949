"""Words the advice for serving an export, about settings that its files cannot carry."""

import json
import shlex
from dataclasses import replace

from nemo_vlm.config.model import ModelConfig
from nemo_vlm.config.run import DataConfig
from nemo_vlm.families.media.qwen import Qwen2Rules
from nemo_vlm.families.registry import RULES, media_rules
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
    rules = media_rules(model, replace(data, video_sampling="processor"))
    lines = [
        "To sample video as in training:",
        "  transformers  call the processor with do_sample_frames=True",
        *(_server_flags(rules) if isinstance(rules, Qwen2Rules) else ()),
    ]
    if data.video_sampling == "fill":
        lines.append(
            "This run has data.video_sampling=fill, so some videos will still get other frames."
        )
    return "\n".join(lines)


def _server_flags(rules: Qwen2Rules) -> list[str]:
    limits = rules.video_limits
    frames = {"fps": rules.data.fps, "max_frames": limits.max_frames}
    pixels = {
        "min_pixels": limits.min_pixels,
        "max_pixels": limits.max_pixels,
        "total_pixels": limits.tokens * rules.multiple**2,
    }

    def flag(name: str, settings: dict[str, float]) -> str:
        return shlex.join([name, json.dumps({"video": settings})])

    return [
        f"  vLLM          {flag('--media-io-kwargs', frames)}",
        f"  SGLang        {flag('--mm-process-config', frames | pixels)}",
    ]
