"""Defines `Architecture`, which describes a Hugging Face model type and maps its weight names."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nemo_vlm.config.connectors import ConnectorConfig
from nemo_vlm.config.layers import SublayerSpec
from nemo_vlm.config.parts import PARTS, Part
from nemo_vlm.models.hf_config import HFConfig
from nemo_vlm.models.media.rules import MediaRules

if TYPE_CHECKING:
    from nemo_vlm.config.model import ModelConfig
    from nemo_vlm.config.run import DataConfig

Settings = dict[str, Any]  # in the shape of the whole config: {"model": ..., "data": ...}
Files = dict[str, dict[str, Any]]  # JSON files by name
# The parameters of transformers' module of experts, in its order, and the layers fused in each.
EXPERT_LAYERS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclass(frozen=True, kw_only=True)
class HFConfigWriter:
    """Holds the functions that write a model's JSON files for a Hugging Face export."""

    # Used when there is no source checkpoint to copy files from. The dict maps tokens to ids.
    config: Callable[[ModelConfig, dict[str, int]], dict[str, Any]]
    processors: Callable[[ModelConfig], Files]
    # Changes to the `image_processor` and `video_processor`, given the run's data settings.
    budgets: Callable[[ModelConfig, DataConfig], dict[str, dict[str, Any]]]


@dataclass(frozen=True, kw_only=True)
class PartWriter:
    """Holds the functions that describe one part of a composed model to transformers."""

    config: Callable[[ModelConfig], dict[str, Any]]  # its `vision_config` or `text_config`
    image_processor: Callable[[ModelConfig, DataConfig], dict[str, Any]] = lambda model, data: {}


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Describes one transformers architecture. This is a family's entry in the registry.

    `names` maps our module names to transformers'. `*` stands for an index, and `{vision}` and
    `{text}` for a prefix from `roots`. Modules that map to the same name are concatenated in the
    table's order. An entry may also name a single tensor, and then overrides its module's entry.
    """

    model_types: tuple[str, ...]  # the values of `model_type` in config.json that it reads
    parts: tuple[Part, ...] = PARTS
    # Converts config.json and the image processor's config to our settings.
    read: Callable[[HFConfig, HFConfig], Settings]
    names: dict[str, str]
    # Entries that replace those in `names` if the vision encoder's MLP is gated.
    gated_vision_names: dict[str, str] = field(default_factory=dict)
    roots: dict[str, tuple[str, ...]]  # prefixes: the Hub's first, transformers' in-memory one last
    patch_dimensions: int = 2  # of the convolution in transformers' patch embedding
    unused: tuple[str, ...] = ()  # patterns of stored tensors that our model does not use
    # Patterns of stored tensors that our model does not use, but that an export must keep.
    untrained: Callable[[ModelConfig], Collection[str]] = lambda model: ()
    # The shapes of tensors that transformers' model needs, but that no output depends on.
    placeholders: Callable[[ModelConfig], dict[str, tuple[int, ...]]] = lambda model: {}
    vocab_size: int = 0  # the stored embedding's rows, if it may have more than our model's
    full_precision: tuple[str, ...] = ()  # patterns of tensors that are fp32 in a 16-bit model
    scalars: tuple[str, ...] = ()  # suffixes of tensors of shape [] in transformers and [1] here
    batched: tuple[str, ...] = ()  # suffixes of tensors that transformers pads to three axes
    may_be_infinite: tuple[str, ...] = ()  # suffixes of weights that may be saved with infinities
    transposes_experts: bool = False  # the hub's files hold `[experts, inputs, outputs]`
    overflows_float16: bool = False  # if its activations overflow fp16, exports avoid that dtype
    # If vLLM cannot serve LoRA adapters on its experts: the end of the sentence "vLLM ...".
    vllm_expert_lora_error: str | None = None
    writer: HFConfigWriter | None = None
    part_writer: PartWriter | None = None  # for a standalone encoder or decoder
    # A vision-language model also has these two, and a standalone encoder or decoder neither.
    family: str | None = None  # its `model.family`, and the name of its file in conf/family/
    media_rules: type[MediaRules] | None = None  # how it resizes media and places them in text
    # Layer kinds that only this family has, by the short name that a config gives as `_target_`.
    layer_kinds: dict[str, type[SublayerSpec]] = field(default_factory=dict)
    connectors: tuple[type[ConnectorConfig], ...] = ()  # connectors that only this family has
    # For each boolean key of a stack that only this family implements, the spec that it turns on.
    options: dict[str, object] = field(default_factory=dict)

    def roots_in(self, stored: Collection[str]) -> dict[str, str]:
        """Returns each root's longest prefix among the `stored` names, or by default the Hub's."""
        return {
            root: max(
                (prefix for prefix in prefixes if any(name.startswith(prefix) for name in stored)),
                key=len,
                default=prefixes[0],
            )
            for root, prefixes in self.roots.items()
        }

    @property
    def module_roots(self) -> dict[str, str]:
        """The prefixes of the module names in a loaded transformers model."""
        return {root: prefixes[-1] for root, prefixes in self.roots.items()}

    def translate(self, names: Collection[str], roots: dict[str, str]) -> dict[str, list[str]]:
        """Maps each transformers tensor name to the names of our tensors concatenated in it.

        Args:
            names: Our tensor names. Any that the table does not cover are left out.
            roots: The prefixes to use, from `roots_in` or `module_roots`.
        """
        by_hf_name: dict[str, list[str]] = {}
        is_gated = "vision.layers.0.mlp.gate.weight" in names
        for entry, hf_entry in (self.names | (self.gated_vision_names if is_gated else {})).items():
            pattern = re.escape(entry).replace(r"\*", r"(?P<index>\d+)") + r"(?P<kind>\.\w+|)"
            for match in filter(None, map(re.compile(pattern).fullmatch, names)):
                index, kind = match.groupdict().get("index", ""), match["kind"]
                if not kind or entry + kind not in self.names:
                    name = hf_entry.format(**roots).replace("*", index) + kind
                    by_hf_name.setdefault(name, []).append(match[0])
        return by_hf_name

    def modules_in(self, hf_name: str, roots: dict[str, str]) -> list[str]:
        """Returns the names of our modules that correspond to the transformers module `hf_name`."""
        modules = []
        for module, hf_module in self.names.items():
            pattern = re.escape(hf_module.format(**roots)).replace(r"\*", r"(\d+)")
            if match := re.fullmatch(pattern, hf_name):
                modules.append(module.replace("*", "".join(match.groups())).removesuffix(".weight"))
        return modules


def holds_experts(hf_name: str) -> bool:
    """Returns whether a transformers parameter stacks the matrices of all experts."""
    return hf_name.endswith(tuple(f".experts.{name}" for name in EXPERT_LAYERS))


def within(parent: str, hf_parent: str, names: dict[str, str]) -> dict[str, str]:
    """Prefixes both sides of a name table with the names of the parent module."""
    return {f"{parent}.{name}": f"{hf_parent}.{hf_name}" for name, hf_name in names.items()}
