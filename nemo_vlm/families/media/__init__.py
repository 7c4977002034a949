"""How each family cuts images and videos into views, and writes them into the text."""

from nemo_vlm.config.model import ModelConfig
from nemo_vlm.config.run import DataConfig
from nemo_vlm.families.media.layout import CountTokens
from nemo_vlm.families.media.qwen import Qwen2Rules, Qwen3Rules, Qwen25Rules
from nemo_vlm.families.media.rules import MediaRules
from nemo_vlm.families.media.smolvlm import SmolVLMRules

RULES: dict[str, type[MediaRules]] = {
    "composed": MediaRules,
    "qwen2_vl": Qwen2Rules,
    "qwen2_5_vl": Qwen25Rules,
    "qwen3_vl": Qwen3Rules,
    "smolvlm": SmolVLMRules,
}


def media_rules(
    model: ModelConfig, data: DataConfig, count_tokens: CountTokens | None = None
) -> MediaRules:
    """The family's rules. Refuses a budget that the family cannot honour."""
    return RULES[model.family](model, data, count_tokens)
