"""Implements `nemo_vlm.load`, the Python API for asking a model questions."""

import logging
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from PIL.Image import Image as PILImage

from nemo_vlm.config.checks import check_config
from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.json_schema import schema_text
from nemo_vlm.config.paths import resolve_paths
from nemo_vlm.config.run import DataConfig, GenerationConfig, RunConfig
from nemo_vlm.config.schema import build
from nemo_vlm.config.tools import TOOL_KEYS
from nemo_vlm.data.conversation import Conversation, SampleError
from nemo_vlm.data.formats import question_conversation
from nemo_vlm.data.media.files import MediaFiles
from nemo_vlm.data.media.images import image_bytes
from nemo_vlm.parallel.environment import set_cuda_queues
from nemo_vlm.resolve import load_config

Input = str | os.PathLike[str] | bytes | PILImage
Inputs = Input | Sequence[Input] | None


def load(run_or_model: str | os.PathLike[str], *overrides: str) -> "LoadedModel":
    """Loads a model for inference.

    Args:
        run_or_model: A run folder, a checkpoint, a Hugging Face folder or a hub id.
        *overrides: Settings as `nemo-vlm-generate` takes them, such as `"data.max_pixels=262144"`.
    """
    config = load_config([f"model.pretrained={os.fspath(run_or_model)}", *overrides], "generate")
    require(
        config.trainer.world_size == int(os.environ.get("WORLD_SIZE", 1)),
        f"This layout needs {config.trainer.world_size} process(es), and load() starts none. "
        "Start that many with torchrun, or use nemo-vlm-generate.",
    )
    return LoadedModel(config)


class LoadedModel:
    """A model that answers questions, as `nemo_vlm.load` returns it.

    In a parallel layout, every rank must build one and ask the same questions.
    """

    def __init__(self, config: RunConfig) -> None:
        set_cuda_queues(config.strategy)
        with warnings.catch_warnings(action="ignore"):  # megatron-core lists its missing extras
            from nemo_vlm.generation.session import Session

        self.config = config
        self.session = Session(config)

    def ask(
        self,
        prompt: str | None = None,
        *,
        image: Inputs = None,
        video: Inputs = None,
        system: str | None = None,
        **generation: Any,
    ) -> str:
        """Returns the model's answer to one question.

        Args:
            prompt: The question. It defaults to the prompt that the run was trained on.
            image: A path, a file's bytes or a PIL image, or a list of them.
            video: A path or a file's bytes, or a list of them.
            system: Replaces the run's system message for this question. "" leaves the choice to the
                chat template.
            **generation: Overrides of `generation.*` settings for this question, such as `top_p`.
        """
        _require_text("system", system)
        for key in generation.keys() & TOOL_KEYS:
            raise UserError(
                f'Tools are set for a whole model. Pass "generation.{key}=..." to load().'
            )
        settings = asdict(self.config.generation) | generation
        settings["json_schema"] = schema_text(settings["json_schema"])
        resolve_paths({"generation": settings})
        config = replace(self.config, generation=build(GenerationConfig, settings, "generation"))
        check_config(config, training=False, runs_model=True)
        data = config.data if system is None else replace(config.data, system=system)
        conversation = build_question(prompt, image, video, data)
        with _sample_errors_as_user_errors():
            (answer,) = self.session.ask([conversation], config.generation)
        if answer.cut_off:
            logging.getLogger(__name__).warning(
                "The answer was cut off. Raise generation.max_new_tokens to get all of it."
            )
        return answer.prediction


def build_question(
    prompt: str | None, image: Inputs, video: Inputs, data: DataConfig
) -> Conversation:
    """Builds the one-turn conversation for a question, reading only the media files' headers.

    The arguments are those of `LoadedModel.ask`. `data` supplies the defaults and `media_root`.
    """
    _require_text("prompt", prompt)
    require(bool(prompt or data.prompt), "There is no question to answer. Add prompt=.")
    with _sample_errors_as_user_errors():
        files, root = MediaFiles(data), data.media_root or str(Path.cwd())
        images = [files.pages(file, root) for file in _files("image", image, root)]
        videos = [files.video(file, root) for file in _files("video", video, root)]
        return question_conversation(prompt, images, videos, data)


def _require_text(name: str, value: object) -> None:
    """Raises, with advice on the likely mistake, unless the argument is a string or None."""
    if value is None or isinstance(value, str):
        return
    fix = "Give pictures as image= or video=."
    if isinstance(value, list | tuple | dict):
        fix = "ask() takes one question and no history: call it once for each, and give a system "
        fix += "turn as system=."
    raise UserError(f"{name} must be a string, not {type(value).__name__}. {fix}")


def _files(key: str, value: Inputs, root: str) -> Iterator[str | bytes]:
    """Flattens the `image` or `video` argument, which `key` names, into paths and file bytes."""
    if isinstance(value, PILImage):
        yield image_bytes(value)
    elif isinstance(value, bytes):
        yield value
    elif isinstance(value, str | os.PathLike):
        name = os.fspath(value)
        require(name, f"{key} is empty. Name a file, or leave it out.")
        path = os.path.join(root, os.path.expanduser(name))  # noqa: PTH111, PTH118 - never raise
        require(
            not os.path.isdir(path),  # noqa: PTH112
            f"{key}: {name} is a folder. Name a file in it, or several as {key}=[a,b].",
        )
        yield name
    elif isinstance(value, Iterable) and not hasattr(value, "shape"):  # do not iterate arrays
        for item in value:
            yield from _files(key, item, root)
    elif value is not None:
        raise UserError(
            f"{key} must be a path, a file's bytes, a PIL image or a list of them, "
            f"not {type(value).__name__}."
        )


@contextmanager
def _sample_errors_as_user_errors() -> Iterator[None]:
    """Turns a `SampleError` into a `UserError` about the question."""
    try:
        yield
    except SampleError as cause:
        raise UserError(f"This question cannot be asked: {cause}") from None
