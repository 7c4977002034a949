"""Reads a PEFT adapter folder's settings, and finds the nemo-vlm layers that it adapts."""

import math
import re
from collections.abc import Collection
from typing import Any

from nemo_vlm.checkpoint.pretrained.sources import (
    ADAPTER_CONFIG,
    ADAPTER_FILE,
    PretrainedModel,
    read_headers,
)
from nemo_vlm.config.errors import UserError
from nemo_vlm.config.parts import PARTS
from nemo_vlm.models.architecture import EXPERT_LAYERS, holds_experts
from nemo_vlm.models.hf_config import HFConfig
from nemo_vlm.models.registry import LORA_MODULES, choose_architecture
from nemo_vlm.planning.shapes import is_token_table

PREFIX = "base_model.model."  # of each tensor's name
DOWN, UP = ".lora_A.weight", ".lora_B.weight"
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # despite its name, it replaces those rows
# With any of these, a layer's weight is no longer the base's plus B times A.
_VARIANTS = ("use_dora", "use_qalora", "fan_in_fan_out", "layer_replication")
_VARIANTS_FOR_SOME_TOKENS = ("alora_invocation_tokens", "arrow_config")
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


def wrapper_name(parameter: str, adapted: Collection[str]) -> str:
    """Returns the name of the module in which peft stores an expert parameter's adapter.

    peft wraps the experts' module once per adapted parameter, with later parameters further out.

    Args:
        parameter: The Hugging Face name of a fused expert parameter.
        adapted: The names of all expert parameters that have an adapter.
    """
    module, _, leaf = parameter.rpartition(".")
    later = list(EXPERT_LAYERS)[list(EXPERT_LAYERS).index(leaf) + 1 :]
    return module + ".base_layer" * sum(f"{module}.{layer}" in adapted for layer in later)


class AdapterFolder:
    """The settings and tensor shapes of a PEFT adapter folder. No tensor data is read.

    Opening it raises `UserError` unless the adapter is plain LoRA.
    """

    def __init__(self, source: PretrainedModel, backend: str) -> None:
        self.config = config = HFConfig.read(source.folder / ADAPTER_CONFIG).with_defaults(
            r=8, lora_alpha=8.0, lora_dropout=0.0, init_lora_weights=True
        )
        config.require(peft_type="LORA")
        fix = "only plain LoRA is supported. Merge it with peft's merge_and_unload, and load that"
        for key in (*_VARIANTS, *_VARIANTS_FOR_SOME_TOKENS):
            if config.get(key):
                config.raise_unsupported(key, fix)
        if config.get("init_lora_weights", True) not in _INITS_THAT_KEEP_THE_BASE:
            config.raise_unsupported("init_lora_weights", fix)
        self.file = source.folder / ADAPTER_FILE
        if not self.file.is_file():
            raise UserError(
                f"{source.folder} has no {ADAPTER_FILE}. peft's save_pretrained writes it; "
                "pickles are not read."
            )
        headers = read_headers(self.file)
        self.stored_names = {self._normalized_name(name): name for name in headers}
        self.shapes = {name: headers[stored][0] for name, stored in self.stored_names.items()}
        base_config = HFConfig.read(source.model_files / "config.json")
        self.architecture = choose_architecture(base_config, backend)
        self.roots = self.architecture.roots_in(self.shapes)

    @property
    def token_ids(self) -> list[int]:
        """Every id in `trainable_token_indices`, in order."""
        modules = [name.removesuffix(TOKEN_ROWS) for name in self.shapes if TOKEN_ROWS in name]
        return sorted({id_ for module in modules for id_ in self.token_ids_of(module)})

    def token_ids_of(self, module: str) -> list[int]:
        """Returns the id of each row that the adapter stores for an embedding or output layer."""
        ids = self.config.get("trainable_token_indices") or []
        if isinstance(ids, dict):
            ids = next((value for key, value in ids.items() if module.endswith(key)), [])
        return ids

    @property
    def vocab_size(self) -> int:
        """The fewest rows that the embedding must have for this adapter's tensors, or 0."""
        rows = [
            shape[0]
            for name, shape in self.shapes.items()
            if name.endswith(".weight")
            for module in self.architecture.modules_in(name.removesuffix(".weight"), self.roots)
            if is_token_table(f"{module}.weight")
        ]
        return max([min(rows, default=0), *(id_ + 1 for id_ in self.token_ids)])

    def scale(self, module: str) -> float:
        """Returns the factor by which peft multiplies this module's `B @ A`."""
        return self._scale(
            self._module_setting("alpha_pattern", module, "lora_alpha"), self.rank(module)
        )

    def rank(self, module: str) -> int:
        """Returns the LoRA rank of a module, given by its Hugging Face name."""
        if holds_experts(module):  # A has `rank` rows per expert, so its shape is not the rank
            return self._module_setting("rank_pattern", module, "r")
        return self.shapes[module + DOWN][0]

    def lora_settings(self) -> dict[str, Any]:
        """Returns the `peft` settings of a run that continues training this adapter."""
        rank, layers, saved = self.config["r"], set(), set()
        for name in self.shapes:
            module = name.removesuffix(DOWN) if name.endswith(DOWN) else name.rpartition(".")[0]
            paths = [path.split(".") for path in self.architecture.modules_in(module, self.roots)]
            if not name.endswith(DOWN):
                saved |= {path[0] for path in paths}
                continue
            layers |= {
                (path[0], path[-1])
                for path in paths
                if path[-1] in LORA_MODULES or not self.architecture.names
            }
            if len(paths) == 1:  # a fused module's rank may be the sum of its layers'
                rank = max(rank, self.rank(module))
        parts = {part for part, _ in layers}
        return {
            "rank": rank,
            "alpha": rank * self._scale(self.config["lora_alpha"], self.config["r"]),
            "dropout": self.config["lora_dropout"],
            "parts": [part for part in PARTS if part in parts],
            "modules": sorted({module for _, module in layers}),
            "train_in_full": [part for part in PARTS if part in saved - parts],
        }

    def _module_setting(self, patterns: str, module: str, default_key: str) -> Any:
        """Returns the module's value in the config table `patterns`, or else the default key's."""
        table = self.config.section(patterns).values
        matches = (
            value for key, value in table.items() if re.fullmatch(rf"(.*\.)?({key})", module)
        )
        return next(matches, self.config[default_key])

    def _normalized_name(self, stored: str) -> str:
        """Strips peft's prefix, and names an expert adapter as if its parameter were a layer."""
        name = stored.removeprefix(PREFIX).replace(".token_adapter.base_layer.", ".")
        if match := re.fullmatch(r"(.*\.experts)(\.base_layer)*(\.lora_[AB]\.weight)", name):
            targets = tuple(f".{target}" for target in self.config.get("target_parameters", []))
            parameters = (f"{match[1]}.{layer}" for layer in EXPERT_LAYERS)
            adapted = [parameter for parameter in parameters if f".{parameter}".endswith(targets)]
            for parameter in adapted:
                if wrapper_name(parameter, adapted) + match[3] == name:
                    return parameter + match[3]
        return name

    def _scale(self, alpha: float, rank: int) -> float:
        """Returns the factor on the adapter's output, for LoRA or rank-stabilized LoRA."""
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
