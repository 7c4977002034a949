"""Holds the settings of tool calling, which rollouts and generated answers have in common."""

import re
from dataclasses import dataclass, fields
from typing import Any, Self

from nemo_vlm.config.errors import require

ZOOM = "zoom"  # the one built-in tool
WITH_TOOLS = "with_tools"  # the `data.chat_template` that adds tool calling to the model's own
_MAX_NEW_TOKENS = 4096  # the default with tools, whose images count too


@dataclass(frozen=True, kw_only=True)
class ToolSettings:
    """The tools that a model may call while it answers, and their limits.

    Attributes:
        tools: The import path of each function, or `zoom`.
        environment: The import path of a class, which gets an instance for each rollout.
        max_tool_calling_iterations: The most turns whose calls are run. None sets no limit.
        tool_timeout: The seconds after which a call gives the model an error.
        tool_concurrency: The most rollouts of a model replica whose calls run at once.
    """

    tools: tuple[str, ...] = ()
    environment: str | None = None
    max_tool_calling_iterations: int | None = None
    tool_timeout: float = 60.0
    tool_concurrency: int = 32

    @classmethod
    def read(cls, owner: Any, section: str) -> Self | None:
        """Returns the checked settings among a config section's, or None if it names no tools.

        Args:
            owner: The section's dataclass, which has an attribute for each setting.
            section: The section's name, for messages.
        """
        settings = cls(**{key: getattr(owner, key) for key in TOOL_KEYS})
        is_used = bool(settings.tools or settings.environment)
        for key in TOOL_KEYS[2:]:
            value = getattr(settings, key)
            require(value is None or value > 0, f"{section}.{key} must be above 0, not {value}.")
            require(
                is_used or value == getattr(cls, key),
                f"{section}.{key} does nothing without {section}.tools or {section}.environment.",
            )
        for path in settings.user_code:
            require(
                re.search("[.:]", path),
                f"There is no {path}. Name a tool or an environment as module.name. The one "
                f"built-in tool is {ZOOM}.",
            )
        return settings if is_used else None

    @property
    def user_code(self) -> tuple[str, ...]:
        """The import paths of the user's tools and environment."""
        paths = tuple(path for path in self.tools if path != ZOOM)
        return (*paths, self.environment) if self.environment else paths


TOOL_KEYS = tuple(field.name for field in fields(ToolSettings))
LIMIT_KEYS = ("tool_timeout", "tool_concurrency")  # a resumed run may change these


def apply_tool_defaults(settings: dict[str, Any], is_inference: bool) -> None:
    """Completes the `generation` section of the settings that a user gave, in place.

    Inference has no objective, so there the objective's tool keys stand for those of `generation`.
    """
    objective, generation = settings.get("objective"), settings.get("generation") or {}
    if is_inference and isinstance(objective, dict):
        generation |= {key: objective.pop(key) for key in TOOL_KEYS if key in objective}
    has_tools = generation.get("tools") or generation.get("environment")
    if has_tools and generation.get("max_new_tokens") is None:
        generation["max_new_tokens"] = _MAX_NEW_TOKENS
    if generation:
        settings["generation"] = generation
