"""Builds a transformers model without its weights, and finds its parts, layers and head."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedModel

from nemo_vlm.checkpoint.pretrained.new_tokens import needed_rows, set_vocab_size
from nemo_vlm.checkpoint.pretrained.sources import locate_model_files
from nemo_vlm.config.errors import UserError, first_line, require
from nemo_vlm.config.layers import Weight, Weights
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.models.architecture import holds_experts
from nemo_vlm.models.transformers.spec import NEEDS_TRUST, part_of_module, weight_name
from nemo_vlm.models.transformers.tying import stores_two_tables


class Slot(NamedTuple):
    """Says where a tensor is in a model. It stays valid when FSDP replaces the tensor."""

    module: nn.Module
    attribute: str

    @property
    def tensor(self) -> Any:
        return getattr(self.module, self.attribute)


@dataclass(frozen=True)
class Description:
    """A model on the meta device, and the shape of each of its parameters by our name."""

    module: Any
    weights: Weights


def build_empty(folder: Path, trust_remote_code: bool, dtype: torch.dtype, rows: int = 0) -> Any:
    """Builds the model of a config.json. Its parameters are on the meta device, its buffers not.

    Its vocabulary is enlarged to `rows`, if it is smaller.
    """

    def to_meta(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta:  # a tied weight must stay the same object
            return parameter
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    trust: dict[str, Any] = {"trust_remote_code": trust_remote_code}
    hook = nn.modules.module.register_module_parameter_registration_hook(to_meta)
    try:
        config = AutoConfig.from_pretrained(folder, **trust)
        vars(config).pop("quantization_config", None)
        if stores_two_tables(folder):
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        if rows and rows > config.get_text_config().vocab_size:
            set_vocab_size(vars(config), vars(config.get_text_config()), rows)
        with torch.random.fork_rng(devices=[]):
            return AutoModelForImageTextToText.from_config(config, dtype=dtype, **trust).eval()
    except Exception as error:  # a model's constructor can raise anything
        require("trust_remote_code" not in str(error), NEEDS_TRUST)
        raise UserError(
            f"transformers cannot build {folder} as an image-text-to-text model "
            f"({first_line(error)}). Name a vision-language model, or install or upgrade what "
            "that message names."
        ) from None
    finally:
        hook.remove()


def describe(model: ModelConfig) -> Description:
    """Returns the description of `model.pretrained`, which callers must not change."""
    folder = locate_model_files(model)
    contents = (folder / "config.json").read_bytes(), stores_two_tables(folder)
    return _describe(folder, contents, model.trust_remote_code, needed_rows(model))


@lru_cache(maxsize=4)
def _describe(folder: Path, _contents: object, trust_remote_code: bool, rows: int) -> Description:
    module = build_empty(folder, trust_remote_code, torch.float32, rows)
    adaptable = adaptable_weights(module)
    weights = {
        name: Weight(
            tuple(slot.tensor.shape) or (1,),
            is_linear=name in adaptable,
            is_constant=not slot.tensor.requires_grad or "audio" in name,  # which is never fed
            is_transposed=getattr(slot.module, "is_transposed", False),
        )
        for name, slot in parameter_slots(module).items()
    }
    return Description(module, weights)


def parameter_slots(model: nn.Module) -> dict[str, Slot]:
    """Returns each parameter's place by our name. A tied one has only its first name."""
    return {weight_name(name): _slot(model, name) for name, _ in model.named_parameters()}


def buffer_slots(model: nn.Module) -> dict[str, Slot]:
    """Returns each persistent buffer's place by our name."""
    saved = model.state_dict()
    return {
        weight_name(name): _slot(model, name) for name, _ in model.named_buffers() if name in saved
    }


def _slot(model: nn.Module, name: str) -> Slot:
    path, _, attribute = name.rpartition(".")
    return Slot(model.get_submodule(path), attribute)


def is_plain_linear(module: nn.Module) -> bool:
    """Returns whether the module computes exactly what `nn.Linear` does."""
    return type(module).forward is nn.Linear.forward


def adaptable_weights(model: Any) -> set[str]:
    """Returns the weights that LoRA and quantization apply to: linear layers and stacked experts.

    As in the native models, the output layer and the experts' routers are left out.
    """
    names = {name for name, _ in model.named_parameters() if holds_experts(name)}
    for path, module in model.named_modules():
        siblings = model.get_submodule(path.rpartition(".")[0])
        is_router = hasattr(siblings, "experts") or "router" in path
        if is_plain_linear(module) and module is not model.get_output_embeddings():
            names |= set() if is_router else {f"{path}.weight"}
    return set(map(weight_name, names))


def layer_stacks(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.ModuleList]]:
    """Yields the outermost lists of layers in a module, each with its name."""
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList) and len(child):
            yield path + name, child
        else:
            yield from layer_stacks(child, f"{path}{name}.")


def find_decoder(model: nn.Module) -> tuple[Any, nn.ModuleList]:
    """Returns the module that runs the text decoder's layers, and those layers."""

    def likeliest(item: tuple[str, nn.ModuleList]) -> tuple[bool, bool, int]:
        path, layers = item
        size = sum(weight.numel() for weight in layers.parameters())
        return part_of_module(path) == "decoder", "decoder" in path, size

    path, layers = max(layer_stacks(model), key=likeliest)
    return model.get_submodule(path.rpartition(".")[0]), layers


def find_encoders(module: nn.Module, path: str = "") -> Iterator[nn.Module]:
    """Yields the vision encoders: the outermost models that are outside the text decoder."""
    for name, child in module.named_children():
        if part_of_module(path + name) == "vision" and isinstance(child, PreTrainedModel):
            yield child
        else:
            yield from find_encoders(child, f"{path}{name}.")
