"""The settings of each objective that `objective=` can choose."""

from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from nemo_vlm.config.errors import require
from nemo_vlm.config.user_code import instantiate

if TYPE_CHECKING:
    from nemo_vlm.models.objective import Objective

Holds = Literal["conversations", "pairs", "prompts"]  # what the records of the data must be
BUILT_IN_REWARDS = ("exact_match", "number", "format", "json_fields", "box_overlap")


@dataclass(frozen=True, kw_only=True)
class SFTConfig:
    type: Literal["sft"] = "sft"

    reads: ClassVar[Holds] = "conversations"


@dataclass(frozen=True, kw_only=True)
class DPOConfig:
    type: Literal["dpo"] = "dpo"
    beta: float = 0.1
    loss_type: Literal["sigmoid", "robust", "hinge", "ipo", "simpo"] = "sigmoid"
    label_smoothing: float = 0.0  # robust: the share of pairs that are taken to be swapped
    simpo_gamma: float | None = None  # None is 0.5
    sft_weight: float = 0.0  # of the mean cross-entropy over the step's chosen tokens

    reads: ClassVar[Holds] = "pairs"

    @property
    def has_reference(self) -> bool:
        return self.loss_type != "simpo"

    @property
    def gamma(self) -> float:
        return 0.5 if self.simpo_gamma is None else self.simpo_gamma

    def build(self) -> "Objective":
        return resolve_name("nemo_vlm.objectives.losses:DPO")(self)


@dataclass(frozen=True, kw_only=True)
class GRPOConfig:
    type: Literal["grpo"] = "grpo"
    rewards: tuple[str, ...] = ("exact_match",)  # built-in names, or a function's import path
    reward_weights: tuple[float, ...] | None = None
    tolerance: float | None = None  # of `number`, as a share of the true one; None is 0
    pattern: str | None = None  # of `format`
    num_generations: int = 8
    max_completion_length: int = 512
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    beta: float = 0.0  # of the KL term
    loss_type: Literal["dapo", "dr_grpo", "grpo"] = "dapo"
    scale_rewards: Literal["group", "batch", "none"] = "group"
    num_iterations: int = 1  # updates on a step's answers
    epsilon: float = 0.2
    epsilon_high: float | None = None  # None is epsilon

    reads: ClassVar[Holds] = "prompts"

    @property
    def has_reference(self) -> bool:
        return self.beta > 0

    @property
    def own_rewards(self) -> list[str]:
        return [name for name in self.rewards if name not in BUILT_IN_REWARDS]

    @property
    def reward_names(self) -> list[str]:
        """What each is logged as."""
        return [name.replace(":", ".").rpartition(".")[2] for name in self.rewards]

    @property
    def needs_truth(self) -> bool:
        return any(name in BUILT_IN_REWARDS and name != "format" for name in self.rewards)

    def build(self) -> "Objective":
        return resolve_name("nemo_vlm.objectives.losses:GRPO")(self)


@dataclass(frozen=True, kw_only=True)
class DistillConfig:
    type: Literal["distill"] = "distill"
    teacher: str  # anything that model.pretrained may be
    beta: float = 0.5  # 0 is the forward KL, and 1 the reverse
    temperature: float = 1.0
    on_policy: bool = False  # on the student's own answers, in place of the data's
    max_completion_length: int = 512

    @property
    def reads(self) -> Holds:
        return "prompts" if self.on_policy else "conversations"

    def build(self) -> "Objective":
        return resolve_name("nemo_vlm.objectives.losses:Distillation")(self)


@dataclass(frozen=True, kw_only=True)
class CustomObjectiveConfig:
    type: Literal["custom"] = "custom"
    _target_: str
    arguments: dict[str, Any] = field(default_factory=dict)  # the keys beside _target_

    reads: ClassVar[Holds] = "conversations"

    def build(self) -> "Objective":
        """Imports the user's class, and with it torch."""
        objective = instantiate("objective", self._target_, self.arguments)
        require(
            isinstance(objective, resolve_name("nemo_vlm.models.objective:Objective")),
            f"objective._target_={self._target_} is not a nemo_vlm.Objective.",
        )
        return objective


ObjectiveConfig = SFTConfig | DPOConfig | GRPOConfig | DistillConfig | CustomObjectiveConfig
