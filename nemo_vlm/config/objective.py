"""The settings of each objective that `objective=` can choose."""

from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal

from nemo_vlm.config.errors import UserError, require

if TYPE_CHECKING:
    from nemo_vlm.models.objective import Objective


@dataclass(frozen=True, kw_only=True)
class SFTConfig:
    type: Literal["sft"] = "sft"


@dataclass(frozen=True, kw_only=True)
class CustomObjectiveConfig:
    type: Literal["custom"] = "custom"
    _target_: str
    arguments: dict[str, Any] = field(default_factory=dict)  # the keys beside _target_

    def build(self) -> "Objective":
        """Imports the user's class, and with it torch."""
        key, base = f"objective._target_={self._target_}", "nemo_vlm.models.objective.Objective"
        try:
            module, _, name = self._target_.rpartition(".")
            objective = resolve_name(f"{module}:{name}")(**self.arguments)
        except Exception as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            raise UserError(
                f"{key} cannot be built: {cause}. Its module must be on PYTHONPATH, and the keys "
                "beside _target_ are its arguments."
            ) from None
        require(isinstance(objective, resolve_name(base)), f"{key} is not a nemo_vlm.Objective.")
        return objective


ObjectiveConfig = SFTConfig | CustomObjectiveConfig
