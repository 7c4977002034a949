"""Train vision-language models on megatron-core, from a laptop's CPU to a cluster."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nemo_vlm.cli.api import evaluate, load_config, train
    from nemo_vlm.config.errors import UserError
    from nemo_vlm.config.parts import VisionConfig
    from nemo_vlm.generation.api import load
    from nemo_vlm.models.native.vision.encoder import VisionEncoder
    from nemo_vlm.nn.connectors.perceiver.module import Perceiver
    from nemo_vlm.nn.connectors.perceiver.spec import PerceiverConfig
    from nemo_vlm.nn.float16 import Float16Module
    from nemo_vlm.objectives.base import Objective
    from nemo_vlm.training.data_module import VLMDataModule
    from nemo_vlm.training.module import VLMModule
    from nemo_vlm.training.strategy import MegatronStrategy

__version__ = "0.1.0"

__all__ = [
    "Float16Module",
    "MegatronStrategy",
    "Objective",
    "Perceiver",
    "PerceiverConfig",
    "UserError",
    "VLMDataModule",
    "VLMModule",
    "VisionConfig",
    "VisionEncoder",
    "evaluate",
    "load",
    "load_config",
    "train",
]


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, as torch takes seconds and `--help` does not need it."""
    match name:
        case "Float16Module":
            from nemo_vlm.nn.float16 import Float16Module

            return Float16Module
        case "Objective":
            from nemo_vlm.objectives.base import Objective

            return Objective
        case "Perceiver":
            from nemo_vlm.nn.connectors.perceiver.module import Perceiver

            return Perceiver
        case "PerceiverConfig":
            from nemo_vlm.nn.connectors.perceiver.spec import PerceiverConfig

            return PerceiverConfig
        case "VisionConfig":
            from nemo_vlm.config.parts import VisionConfig

            return VisionConfig
        case "VisionEncoder":
            from nemo_vlm.models.native.vision.encoder import VisionEncoder

            return VisionEncoder
        case "MegatronStrategy":
            from nemo_vlm.training.strategy import MegatronStrategy

            return MegatronStrategy
        case "VLMDataModule":
            from nemo_vlm.training.data_module import VLMDataModule

            return VLMDataModule
        case "VLMModule":
            from nemo_vlm.training.module import VLMModule

            return VLMModule
        case "UserError":
            from nemo_vlm.config.errors import UserError

            return UserError
        case "evaluate":
            from nemo_vlm.cli.api import evaluate

            return evaluate
        case "load":
            from nemo_vlm.generation.api import load

            return load
        case "load_config":
            from nemo_vlm.cli.api import load_config

            return load_config
        case "train":
            from nemo_vlm.cli.api import train

            return train
    raise AttributeError(f"module 'nemo_vlm' has no attribute {name!r}")
