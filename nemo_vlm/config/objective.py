"""Holds the `objective` section of a config, and what an objective may require of the run."""

import inspect
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from nemo_vlm.config.errors import require
from nemo_vlm.config.tools import ToolSettings
from nemo_vlm.config.user_code import import_target, instantiate

if TYPE_CHECKING:
    from nemo_vlm.config.run import RunConfig
    from nemo_vlm.objectives.base import Objective

RecordKind = Literal["conversations", "pairs", "feedback", "prompts"]


@dataclass(frozen=True, kw_only=True)
class RolloutSettings:
    """How completions are sampled for each prompt, from the model that is being trained."""

    num_generations: int = 1
    max_completion_length: int = 512
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    tools: ToolSettings | None = None  # their results count towards the length limit

    def __post_init__(self) -> None:
        for key in ("num_generations", "max_completion_length", "temperature", "top_p"):
            value = getattr(self, key)
            require(value > 0, f"objective.{key} must be above 0, not {value}.")
        require(self.top_p <= 1, f"objective.top_p must be at most 1, not {self.top_p}.")
        require(self.top_k >= 0, f"objective.top_k must be at least 0, not {self.top_k}.")


@dataclass(frozen=True, kw_only=True)
class Requirements:
    """What an objective needs from the run. The rest of the package reads only this.

    Attributes:
        records: The kind of record that it trains on. `prompts` goes with `rollouts`. `feedback`
            is one answer, with the field `label`: whether it is desirable.
        reference: Whether it needs `Record.ref_log_probs` from the model that the run started
            with: for every `token`, or summed over each answer's `sequence`.
        teacher: A frozen model, given like `model.pretrained`, whose logits `per_token` receives.
        rollouts: How to sample the completions that become each record's answers.
        num_iterations: The number of optimizer updates on each step's records.
        validation_loss: If False, validation computes no loss, and reports only what `prepare`
            logs. It then samples one greedy completion for each prompt.
        ground_truth: Whether a prompt with no ground-truth answer is a bad sample.
        all_columns: Whether it may read any column of a prompt, so none is reported as unread.
        user_code: Import paths of other code that it calls. A resumed run warns if that changed.
    """

    records: RecordKind = "conversations"
    reference: Literal["token", "sequence"] | None = None
    teacher: str | None = None
    rollouts: RolloutSettings | None = None
    num_iterations: int = 1
    validation_loss: bool = True
    ground_truth: bool = False
    all_columns: bool = False
    user_code: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require(
            self.records in get_args(RecordKind) and self.reference in ("token", "sequence", None),
            "An objective's records must be conversations, pairs, feedback or prompts, and its "
            "reference token, sequence or None. Fix its requirements().",
        )
        require(
            (self.records == "prompts") == (self.rollouts is not None),
            "An objective that reads prompts needs rollouts, and rollouts need "
            'records="prompts". Fix its requirements().',
        )
        require(
            self.num_iterations > 0,
            f"objective.num_iterations must be above 0, not {self.num_iterations}.",
        )


@dataclass(frozen=True, kw_only=True)
class ObjectiveConfig:
    """Names an objective and its constructor's arguments.

    Attributes:
        type: The name of a built-in objective, or `custom`.
        _target_: The import path of a custom objective's class.
        arguments: The constructor's arguments. A built-in objective's include its defaults.
        requirements: What the objective declares. This is not a setting, and is not stored. For a
            custom objective it holds the defaults until `load` is called, so that reading a
            stored config never runs the user's code.
    """

    type: str = "sft"
    _target_: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict, hash=False)
    requirements: Requirements = field(default=Requirements(), compare=False, repr=False)

    @staticmethod
    def schemas() -> dict[str, Any]:
        """Returns the dataclass that lists the keys of each built-in objective, by its name."""
        from nemo_vlm.objectives.registry import OBJECTIVES

        return OBJECTIVES

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        """Validates a config's `objective` section, which `as_settings` is the inverse of."""
        from nemo_vlm.config.schema import build  # here, as that module imports this one

        settings = dict(settings)
        name, schemas = settings.pop("type", None) or "sft", cls.schemas()
        if name == "custom":
            custom = build(_CustomSettings, settings, "objective")
            return cls(type=name, _target_=custom._target_, arguments=custom.arguments)
        require(
            isinstance(name, str) and name in schemas,
            f"objective.type cannot be {name!r}. Choose from {', '.join(schemas)}, custom.",
        )
        for key in settings:
            owners = [
                other for other, schema in schemas.items() if key in schema.__dataclass_fields__
            ]
            require(
                name in owners or not owners,
                f"There is no setting objective.{key} for objective={name}. It belongs to "
                f"objective={' or '.join(owners)}.",
            )
        objective = build(schemas[name], settings, "objective")
        return cls(type=name, arguments=asdict(objective), requirements=objective.requirements())

    def as_settings(self) -> dict[str, Any]:
        """Returns the section as a config file holds it."""
        if self._target_:
            return {"type": self.type, "_target_": self._target_, "arguments": self.arguments}
        return {"type": self.type, **self.arguments}

    def build(self) -> "Objective":
        """Returns a new instance of the objective. For a custom one this runs the user's code."""
        if not self._target_:
            return self.schemas()[self.type](**self.arguments)
        from nemo_vlm.objectives.registry import Objective

        objective = instantiate("objective", self._target_, self.arguments)
        require(
            isinstance(objective, Objective),
            f"objective._target_={self._target_} is not a nemo_vlm.Objective.",
        )
        return objective

    def load(self) -> Self:
        """Returns this config with the `requirements` that its objective declares."""
        if not self._overrides("requirements"):
            return self
        requirements = self.build().requirements()
        require(
            isinstance(requirements, Requirements),
            f"{self._target_}.requirements must return a nemo_vlm.objectives.Requirements.",
        )
        return replace(self, requirements=requirements)

    def config_defaults(self, lora: bool) -> dict[str, Any]:
        """Returns the defaults that the objective sets for other sections of the config."""
        return self.build().config_defaults(lora) if self._overrides("config_defaults") else {}

    def check_config(self, config: "RunConfig") -> None:
        """Lets the objective check the rest of the run's settings."""
        if self._overrides("check_config"):
            self.build().check_config(config)

    def for_verification(self) -> Self:
        """Returns the variant of the objective that `nemo-vlm-verify` trains with."""
        if not self._overrides("verification_arguments"):
            return self
        changes = self.build().verification_arguments()
        # A subclass with its own constructor may not take the arguments of its base class.
        parameters = inspect.signature(self._objective_class()).parameters
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
            changes = {key: value for key, value in changes.items() if key in parameters}
        return replace(self, arguments=self.arguments | changes).load()

    @property
    def needs_training_run(self) -> bool:
        """Whether its loss needs more than a plain pass over conversations. Call `load` first."""
        return self.requirements != Requirements() or self._overrides("prepare")

    def _overrides(self, method: str) -> bool:
        """Returns whether the objective's class defines `method`.

        If it does not, only the ranks build it, so its constructor may load a model onto a GPU.
        """
        from nemo_vlm.objectives.registry import Objective

        found = self._objective_class()
        if not inspect.isclass(found):  # a factory, whose product may define anything
            return True
        return getattr(found, method, None) not in (None, getattr(Objective, method))

    def _objective_class(self) -> Any:
        if not self._target_:
            return self.schemas()[self.type]
        return import_target(self._target_, f"objective._target_={self._target_}")


@dataclass(frozen=True, kw_only=True)
class _CustomSettings:
    _target_: str
    arguments: dict[str, Any] = field(default_factory=dict)
