"""Lists the built-in objectives by the name that `objective=` takes.

Each is a dataclass whose fields are its `objective.*` keys, and has a file in `conf/objective/`.
"""

from nemo_vlm.objectives import DPO, GRPO, KTO, ORPO, SFT, Distillation, Objective

OBJECTIVES: dict[str, type[Objective]] = {
    "sft": SFT,
    "dpo": DPO,
    "kto": KTO,
    "orpo": ORPO,
    "grpo": GRPO,
    "distill": Distillation,
}
