"""Training objectives: the interface that users subclass, and the built-in ones.

Importing this package does not import torch, so that config errors are reported at once.
"""

from nemo_vlm.config.objective import Requirements, RolloutSettings
from nemo_vlm.config.tools import ToolSettings
from nemo_vlm.objectives.base import Batch, Objective, Record
from nemo_vlm.objectives.distillation import Distillation
from nemo_vlm.objectives.dpo import DPO
from nemo_vlm.objectives.grpo.objective import GRPO
from nemo_vlm.objectives.kto import KTO
from nemo_vlm.objectives.orpo import ORPO
from nemo_vlm.objectives.sft import SFT

__all__ = [
    "DPO",
    "GRPO",
    "KTO",
    "ORPO",
    "SFT",
    "Batch",
    "Distillation",
    "Objective",
    "Record",
    "Requirements",
    "RolloutSettings",
    "ToolSettings",
]
