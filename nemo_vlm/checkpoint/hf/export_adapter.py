"""Exports a LoRA checkpoint as an adapter that `peft` loads."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_vlm.checkpoint.hf.finetuned import Adapter, TunedWeights, part_of
from nemo_vlm.checkpoint.hf.hf_weights import HFTensor, hf_tensor_layout, table_names
from nemo_vlm.checkpoint.hf.safetensors_io import write_json, write_tensors
from nemo_vlm.checkpoint.hf.weights import CheckpointWeights
from nemo_vlm.checkpoint.pretrained.adapters import DOWN, PREFIX, TOKEN_ROWS, UP, wrapper_name
from nemo_vlm.checkpoint.pretrained.sources import ADAPTER_CONFIG, ADAPTER_FILE
from nemo_vlm.config.errors import UserError
from nemo_vlm.models.architecture import holds_experts
from nemo_vlm.models.registry import architecture_of
from nemo_vlm.planning.shapes import (
    is_token_table,
    model_weights,
    transposed_weights,
    weight_shapes,
)


def can_be_adapter(weights: CheckpointWeights) -> bool:
    """Returns whether the checkpoint is a LoRA run on a base model that transformers loads."""
    is_lora = bool(weights.config.peft) and "connector" in weights.base
    return is_lora and bool(architecture_of(weights.folder / "assets"))


def lora_stages(weights: CheckpointWeights) -> list[TunedWeights]:
    """Returns this run and the earlier LoRA runs that fit in one adapter, newest first.

    The adapter applies to the base model of the last run in the list. Raises `UserError` if the
    checkpoint cannot be exported as an adapter.
    """
    if not weights.config.peft:
        raise UserError(f"{weights.folder} was trained without LoRA. Leave out merge=false.")
    if weights.config.model.family == "composed":
        raise UserError("A composed model is exported only as a whole. Leave out merge=false.")
    if not can_be_adapter(weights):
        raise UserError(
            "A PEFT adapter needs a base model that transformers loads, and this run did not "
            "start from one. Leave out merge=false."
        )
    stages: list[TunedWeights] = [weights]
    while isinstance(earlier := stages[-1].base["connector"], TunedWeights) and earlier.base:
        # peft cannot both replace a module and adapt it.
        if any(
            part_of(layer) in earlier.saved_parts for stage in stages for layer in stage.adapted
        ):
            break
        stages.append(earlier)
    return stages


def write_adapter(
    weights: CheckpointWeights, folder: Path, base: str | None = None, dtype: str = "F32"
) -> None:
    """Writes the adapters of all `lora_stages` as one adapter, whose rank is the sum of theirs.

    Args:
        weights: The LoRA checkpoint.
        folder: The folder to write into.
        base: The base model's path or Hub id. The default is the one that training used.
        dtype: The safetensors dtype of the written tensors.
    """
    config, lora, stages = weights.config, weights.config.peft, lora_stages(weights)
    architecture = architecture_of(weights.folder / "assets", config.model)
    assert lora and architecture
    shapes, scale = weight_shapes(config.model), lora.alpha / lora.rank
    hf_tensors = hf_tensor_layout(config.model, architecture, architecture.module_roots, shapes)
    replaced = {part for stage in stages for part in stage.saved_parts}
    if "decoder" in replaced:  # peft copies modules one by one, which unties them
        embedding, output = table_names(config.model)
        hf_tensors.setdefault(output, HFTensor((embedding,), shapes[embedding]))

    # peft replaces whole modules, so a constant is saved only if it is inside such a module.
    constants = {name for name, weight in model_weights(config.model).items() if weight.is_constant}
    modules_in_full = _outermost(
        name.rpartition(".")[0]
        for name, stored in hf_tensors.items()
        if part_of(stored.names[0]) in replaced and stored.names[0] not in constants
    )
    adapters: dict[str, tuple[Tensor, Tensor]] = {}
    ranks: dict[str, int] = {}
    in_full: dict[str, HFTensor] = {}
    token_ids = sorted({id_ for stage in stages for id_ in stage.token_ids})
    token_rows: dict[str, Tensor] = {}
    rank, transposed = 0, transposed_weights(config.model)
    for name, stored in hf_tensors.items():
        module, part = name.removesuffix(".weight"), part_of(stored.names[0])
        if part in replaced:
            if any(name.startswith(f"{outer}.") for outer in modules_in_full):
                in_full[PREFIX + name] = stored
        elif token_ids and is_token_table(stored.names[0]):
            token_rows[module] = _read_rows(weights, stored.names[0], token_ids)
        elif any(layers := [list(_adapters(stages, weight_name)) for weight_name in stored.names]):
            if holds_experts(name):
                stacks = [a.transposed() if stored.names[0] in transposed else a for a in layers[0]]
                adapters[module] = _concatenate_experts(stacks, scale)
            else:
                rows = [shapes[weight_name][0] for weight_name in stored.names]
                down, up = _concatenate(layers, rows, scale)
                kernel = (1,) * len(stored.shape[2:])  # of a patch embedding
                adapters[module] = down.reshape(-1, *stored.shape[1:]), up.view(*up.shape, *kernel)
            ranks[module] = sum(adapter.rank for layer in layers for adapter in layer)
            rank = max(rank, *(sum(adapter.rank for adapter in layer) for layer in layers))
    experts = list(filter(holds_experts, adapters))
    tensors = {
        PREFIX + (wrapper_name(module, experts) if module in experts else module) + kind: tensor
        for module, pair in adapters.items()
        for kind, tensor in zip((DOWN, UP), pair, strict=True)
    }
    tensors |= {PREFIX + module + TOKEN_ROWS: rows for module, rows in token_rows.items()}

    def read(name: str) -> Tensor:
        """Returns an adapter's tensor, or gathers a weight that is saved in full."""
        return tensors[name] if name in tensors else in_full[name].gather(weights.read)

    def alpha(rank: int) -> Any:
        """Returns the alpha for a rank, as an integer if possible: some readers insist on one."""
        number = lora.alpha * rank / lora.rank
        return int(number) if number == int(number) else number

    saved = {name: tuple(item.shape) for name, item in (tensors | in_full).items()}
    write_tensors(folder / ADAPTER_FILE, saved, dict.fromkeys(saved, dtype), read)
    rank_pattern = {
        re.escape(module): module_rank
        for module, module_rank in ranks.items()
        if module_rank != rank
    }
    write_json(
        folder / ADAPTER_CONFIG,
        {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base or stages[-1].base_sources["connector"].address,
            "r": rank,
            "lora_alpha": alpha(rank),
            # peft does not support dropout in an adapter that targets experts.
            "lora_dropout": 0.0 if experts else lora.dropout,
            "bias": "none",
            "inference_mode": True,
            "target_modules": [module for module in ranks if module not in experts],
            **({"target_parameters": experts} if experts else {}),  # unknown to older readers
            "rank_pattern": rank_pattern,
            "alpha_pattern": {
                module: alpha(module_rank) for module, module_rank in rank_pattern.items()
            },
            "modules_to_save": modules_in_full or None,
            **(
                {"trainable_token_indices": dict.fromkeys(token_rows, token_ids)}
                if token_rows
                else {}
            ),
        },
    )


def _read_rows(weights: CheckpointWeights, name: str, ids: list[int]) -> Tensor:
    """Returns the rows at the ascending `ids` of a table of tokens."""
    region = slice(ids[0], ids[-1] + 1), slice(0, weights.shapes[name][1])
    return weights.read(name, region)[[id_ - ids[0] for id_ in ids]]


def _adapters(stages: list[TunedWeights], name: str) -> Iterator[Adapter]:
    """Yields a weight's adapter in each stage, except those that a later stage continued."""
    layer = name.removesuffix(".weight")
    for later, stage in pairwise([None, *stages]):
        if stage and layer in stage.adapted and not (later and later.continues_adapter(layer)):
            yield stage.adapter(layer)


def _outermost(modules: Iterable[str]) -> list[str]:
    """Returns the modules that are not nested in another of the modules, sorted."""
    names = set(modules)
    return sorted(
        name for name in names if not any(name.startswith(f"{outer}.") for outer in names)
    )


def _concatenate_experts(adapters: list[Adapter], scale: float) -> tuple[Tensor, Tensor]:
    """Concatenates expert adapters in peft's layout, rescaled to `scale`.

    Returns:
        A as `[experts * rank, inputs]`, and B as `[outputs, rank * experts]`.
    """
    down = torch.cat([adapter.down for adapter in adapters], dim=1)
    up = torch.cat([adapter.up * (adapter.scale / scale) for adapter in adapters], dim=2)
    return down.flatten(0, 1), up.permute(1, 2, 0).flatten(1)


def _concatenate(
    layers: list[list[Adapter]], rows: list[int], scale: float
) -> tuple[Tensor, Tensor]:
    """Concatenates adapters along the rank into one A and one B, rescaled to `scale`.

    For fused layers, whose output sizes are `rows`, B is block-diagonal.
    """
    ups = [
        torch.cat(
            [torch.zeros(count, 0), *(adapter.up * (adapter.scale / scale) for adapter in layer)], 1
        )
        for layer, count in zip(layers, rows, strict=True)
    ]
    downs = [adapter.down for layer in layers for adapter in layer]
    return torch.cat(downs), torch.block_diag(*ups)
