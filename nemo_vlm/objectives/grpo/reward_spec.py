"""Parses the entries of `objective.rewards`."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from nemo_vlm.config.errors import require
from nemo_vlm.config.schema import nearest

BUILT_IN_REWARDS = (
    *("exact_match", "token_f1", "anls", "number", "relaxed_accuracy", "vqa_accuracy"),
    *("choice_accuracy", "json_parse_rate", "field_f1", "json_fields"),
    *("box_accuracy", "box_overlap", "format", "soft_overlong"),
)

RewardEntry = str | dict[str, Any]  # a built-in name, an import path, or a _target_ with arguments


class RewardSpec(NamedTuple):
    """Names one reward function and its arguments."""

    name: str  # logged as reward/<name>
    target: str  # a built-in name, or an import path
    arguments: dict[str, Any]

    @classmethod
    def parse(cls, entry: RewardEntry) -> "RewardSpec":
        """Parses and validates one entry, without importing anything."""
        arguments = dict(entry) if isinstance(entry, dict) else {"_target_": entry}
        target = str(arguments.pop("_target_", ""))
        name = arguments.pop("_name_", None) or target.replace(":", ".").rpartition(".")[2]
        require(target, "objective.rewards: an entry has no _target_. Set it to your reward.")
        if target in BUILT_IN_REWARDS:
            require(
                not arguments,
                f"objective.rewards: {target} takes no arguments here. The built-in rewards' "
                "settings are objective.tolerance, .pattern and .soft_punish_cache.",
            )
        else:
            close = nearest(target, BUILT_IN_REWARDS)
            hint = f"Did you mean {close}? " if close else ""
            require(
                re.search("[.:]", target),
                f"objective.rewards: there is no {target}. {hint}"
                f"Choose from {', '.join(BUILT_IN_REWARDS)}, or name yours as module.function.",
            )
        return cls(name, target, arguments)

    @property
    def is_built_in(self) -> bool:
        return self.target in BUILT_IN_REWARDS

    @property
    def needs_ground_truth(self) -> bool:
        return self.is_built_in and self.target not in ("format", "soft_overlong")


def reward_entries(rewards: Any) -> tuple[RewardEntry, ...]:
    """Returns `objective.rewards` as a tuple. It may be one entry, a list, or entries by name."""
    entries = (rewards,) if isinstance(rewards, str | Mapping) else tuple(rewards)
    by_name = entries[0] if len(entries) == 1 else None
    if not isinstance(by_name, Mapping) or not by_name or "_target_" in by_name:
        return entries  # type: ignore[return-value]
    if not all(isinstance(entry, str | dict | None) for entry in by_name.values()):
        return entries  # type: ignore[return-value]
    return tuple(
        {"_name_": name, **(entry if isinstance(entry, dict) else {"_target_": entry})}
        for name, entry in by_name.items()
        if entry is not None
    )
