"""A LoRA checkpoint as an adapter that `peft` loads."""

import logging
import re
import shlex
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_vlm.config.errors import UserError
from nemo_vlm.families.fields import Fields
from nemo_vlm.families.registry import ARCHITECTURES
from nemo_vlm.families.sources import read_json
from nemo_vlm.hf.files import write_json, write_tensors
from nemo_vlm.hf.published import EMBEDDING, OUTPUT, Stored, stored_form
from nemo_vlm.hf.weights import CheckpointWeights, part_of
from nemo_vlm.planning.shapes import weight_shapes

ADAPTER_CONFIG = "adapter_config.json"
_PREFIX = "base_model.model."
_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # what --max-lora-rank accepts


def write_adapter(weights: CheckpointWeights, folder: Path) -> None:
    config, lora = weights.config, weights.config.peft
    if not lora:
        raise UserError(f"{weights.folder} was trained without LoRA. Leave out merge=false.")
    base = weights.base_sources.get("connector")
    kind = Fields.read(weights.folder / "assets/config.json").get("model_type")
    if not base or base.is_checkpoint or kind not in ARCHITECTURES:
        raise UserError(
            "A PEFT adapter needs a base model that transformers loads, and this run did not "
            "start from one. Leave out merge=false."
        )
    architecture, shapes = ARCHITECTURES[kind], weight_shapes(config.model)
    form = stored_form(config.model, architecture, architecture.module_roots, shapes)
    if "decoder" in lora.train_in_full:  # peft copies modules one by one, which unties them
        form.setdefault(OUTPUT, Stored((EMBEDDING,), shapes[EMBEDDING]))

    adapters: dict[str, Tensor] = {}
    ranks: dict[str, int] = {}
    in_full: dict[str, Stored] = {}
    for name, stored in form.items():
        module = name.removesuffix(".weight")
        if part_of(stored.names[0]) in lora.train_in_full:
            in_full[_PREFIX + name] = stored
        elif any(ours.removesuffix(".weight") in weights.adapted for ours in stored.names):
            down, up = _joined(weights, stored)
            adapters[f"{_PREFIX}{module}.lora_A.weight"] = down
            adapters[f"{_PREFIX}{module}.lora_B.weight"] = up
            ranks[module] = len(down)

    def read(name: str) -> Tensor:
        if name in adapters:
            return adapters[name]
        return torch.cat([weights.read(ours) for ours in in_full[name].names])

    saved = {name: tuple(item.shape) for name, item in (adapters | in_full).items()}
    write_tensors(folder / "adapter_model.safetensors", saved, dict.fromkeys(saved, "F32"), read)
    wider = {re.escape(module): rank for module, rank in ranks.items() if rank != lora.rank}
    modules_in_full = {name.removeprefix(_PREFIX).rpartition(".")[0] for name in in_full}
    write_json(
        folder / ADAPTER_CONFIG,
        {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base.address,
            "r": lora.rank,
            "lora_alpha": _plain(lora.alpha),
            "lora_dropout": lora.dropout,
            "bias": "none",
            "inference_mode": True,
            "target_modules": list(ranks),
            "rank_pattern": wider,
            "alpha_pattern": {
                module: _plain(lora.alpha * (rank // lora.rank)) for module, rank in wider.items()
            },
            "modules_to_save": sorted(modules_in_full) or None,
        },
    )
    if beyond := sorted({*lora.parts} - {"decoder"} | {*lora.train_in_full}):
        logging.getLogger(__name__).warning(
            f"This adapter also holds what was trained in the {' and '.join(beyond)}. peft loads "
            "it all, but servers may ignore or refuse anything other than adapters in the "
            "decoder. To be safe, serve a merged export."
        )


def serving_advice(folder: Path) -> str:
    config = read_json(folder / ADAPTER_CONFIG)
    base, rank = (
        config["base_model_name_or_path"],
        max([config["r"], *config["rank_pattern"].values()]),
    )
    most = next((allowed for allowed in _VLLM_RANKS if allowed >= rank), rank)
    command = ["vllm", "serve", base, "--enable-lora", "--max-lora-rank", str(most)]
    return (
        "Load it in Python:\n"
        f"  base = transformers.AutoModelForImageTextToText.from_pretrained({base!r})\n"
        f"  model = peft.PeftModel.from_pretrained(base, {str(folder)!r})\n"
        f"  processor = transformers.AutoProcessor.from_pretrained({str(folder)!r})\n"
        "Or serve it (a server takes its pixel budgets from the base model, not from here):\n"
        f"  {shlex.join([*command, '--lora-modules', f'tuned={folder}'])}"
    )


def _joined(weights: CheckpointWeights, stored: Stored) -> tuple[Tensor, Tensor]:
    """For n fused layers, one A `[n * rank, inputs]` and a block-diagonal B."""
    downs, ups = [], []
    for name in stored.names:
        layer = name.removesuffix(".weight")
        if layer in weights.adapted:
            downs.append(weights.read_saved(f"{layer}.lora_a").float())
            ups.append(weights.read_saved(f"{layer}.lora_b").float())
        else:
            ups.append(torch.zeros(weights.shapes[name][0], 0))
    return torch.cat(downs), torch.block_diag(*ups)


def _plain(number: float) -> Any:
    """Some readers of adapter_config.json insist on an integer alpha."""
    return int(number) if number == int(number) else number
