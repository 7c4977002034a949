"""Tiny random checkpoints of transformers' image-text-to-text architectures.

Each is a complete folder, as a user would download it. `configs` shrinks the default config,
`processors` builds the processor, and the tables `dense`, `experts`, `recurrent` and `others` say
what is particular to each architecture.
"""

from importlib.util import find_spec
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText, GenerationConfig

from tests.support.architectures.configs import make_config
from tests.support.architectures.dense import DENSE
from tests.support.architectures.experts import EXPERTS
from tests.support.architectures.others import OTHERS, UNSUPPORTED
from tests.support.architectures.processors import class_names, make_processor, pil_class_name
from tests.support.architectures.recurrent import RECURRENT

__all__ = [
    "ARCHITECTURES",
    "MODEL_TYPES",
    "UNSUPPORTED",
    "has_video",
    "make_checkpoint",
    "needs_torchvision",
]

ARCHITECTURES = DENSE | EXPERTS | RECURRENT | OTHERS
# Those that work here, given torchvision.
MODEL_TYPES = tuple(
    sorted(name for name, a in ARCHITECTURES.items() if a.package is None or find_spec(a.package))
)
# These have an image processor without torchvision. Pixtral's processor imports it all the same,
# and Fuyu's fails on its own output.
_TORCHVISION_PROCESSORS = {"PixtralProcessor", "FuyuProcessor"}


def make_checkpoint(model_type, folder):
    """Writes the checkpoint of `model_type` into `folder`, the same every time, and returns it."""
    architecture = ARCHITECTURES[model_type]
    processor = make_processor(model_type, architecture)
    config = make_config(model_type, architecture, processor.tokenizer)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config)
        _perturb(model, architecture.noise)
    generation = GenerationConfig.from_model_config(config)
    chat, ids = architecture.chat, processor.tokenizer.convert_tokens_to_ids
    generation.update(eos_token_id=ids([chat.eos, *chat.stops]), pad_token_id=ids(chat.pad))
    generation._from_model_config = False
    model.generation_config = generation
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return Path(folder)


def has_video(model_type):
    """Returns whether the model takes videos."""
    return ARCHITECTURES[model_type].video is not None


def needs_torchvision(model_type):
    """Returns whether making or loading the checkpoint's processor needs torchvision."""
    names = class_names(model_type, ARCHITECTURES[model_type])
    return (
        has_video(model_type)
        or pil_class_name(names["image_processor"]) is None
        or names["processor"] in _TORCHVISION_PROCESSORS
    )


@torch.no_grad()
def _perturb(model, noise):
    """Adds enough noise that every input and every weight, gates included, affects the loss."""
    for parameter in model.parameters():
        if parameter.numel() == 1 and parameter.item() == 0:
            parameter.fill_(0.5)
        is_convolution = parameter.ndim >= 4
        scale = parameter[0].numel() ** -0.5 if is_convolution else 0.1
        parameter.add_(torch.randn_like(parameter), alpha=noise * scale)
