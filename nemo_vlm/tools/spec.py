"""Imports a run's tools and its environment, and describes them for the chat template."""

import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any

from nemo_vlm.config.errors import require
from nemo_vlm.config.tools import ZOOM, ToolSettings
from nemo_vlm.config.user_code import import_target, user_code_errors

Tool = Callable[..., Any]

ZOOM_SCHEMA = {
    "type": "function",
    "function": {
        "name": ZOOM,
        "description": "Shows a part of an image at full resolution.",
        "parameters": {
            "type": "object",
            "properties": {
                "box": {
                    "type": "array",
                    "items": {"type": "number"},
                    "description": "[x1, y1, x2, y2], in bounding box coordinates.",
                },
                "image": {"type": "integer", "description": "Which image, from 0. Default: 0."},
            },
            "required": ["box"],
        },
    },
}
_TEXT_TYPES = ("string", "integer", "number", "boolean", "object", "null")


class ToolSpec:
    """The tools that some `ToolSettings` name. Building this imports the user's code.

    Attributes:
        functions: The user's functions, by name.
        make_environment: Returns a new environment, if the run has one.
        environment_class: The class of those environments.
        methods: The names of the environment's methods that are tools.
        schemas: The JSON schema of every tool, as chat templates take them.
        may_return_images: The names of the tools whose return types do not rule out an image.
    """

    def __init__(self, settings: ToolSettings) -> None:
        self.functions: dict[str, Tool] = {}
        self.methods: list[str] = []
        self.schemas: list[dict[str, Any]] = []
        self.may_return_images: list[str] = []
        for path in settings.tools:
            if path == ZOOM:
                self.schemas.append(ZOOM_SCHEMA)
                self.may_return_images.append(ZOOM)
            else:
                function = import_target(path, f"The tool {path}")
                require(inspect.isroutine(function), f"The tool {path} is not a function.")
                self.functions[self._describe(function, path)] = function
        self.make_environment: Callable[[], Any] | None = None
        self.environment_class: type | None = None
        if settings.environment:
            self._add_environment(settings.environment)
        for name, count in Counter(self.names).items():
            require(count == 1, f"Two tools are named {name}. Rename one, or leave it out.")

    @property
    def names(self) -> list[str]:
        """The name of every tool."""
        return [schema["function"]["name"] for schema in self.schemas]

    def _add_environment(self, path: str) -> None:
        """Imports the environment, and adds its public methods as tools, in TRL's order."""
        self.make_environment = factory = import_target(path, f"The environment {path}")
        with user_code_errors(
            f"The environment {path} cannot be built", "It must be a class that needs no arguments."
        ):
            inspect.signature(factory).bind()
            self.environment_class = factory if inspect.isclass(factory) else type(factory())
        methods = dict(inspect.getmembers(self.environment_class, inspect.isfunction))
        require("reset" in methods, f"The environment {path} needs a method reset(self, **record).")
        for name, method in methods.items():
            if name not in ("reset", "get_reward") and not name.startswith("_"):
                self.methods.append(self._describe(method, f"{path}.{name}"))

    def _describe(self, function: Tool, path: str) -> str:
        """Adds a function's schema, and returns its name."""
        from transformers.utils.chat_template_utils import get_json_schema

        with user_code_errors(
            f"The tool {path} cannot be described to the model",
            "Give it type hints, and a docstring with an Args section.",
        ):
            schema = get_json_schema(function)
        self.schemas.append(schema)
        name, returned = schema["function"]["name"], schema["function"].get("return", {})
        if returned.get("type") not in _TEXT_TYPES:
            self.may_return_images.append(name)
        return name
