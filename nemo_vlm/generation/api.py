"""Implements `nemo_vlm.load`, the Python API for asking a model questions."""

import logging
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL.Image import Image as PILImage

from nemo_vlm.config.checks import check_config
from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.json_schema import schema_text
from nemo_vlm.config.paths import resolve_paths
from nemo_vlm.config.run import DataConfig, GenerationConfig, RunConfig
from nemo_vlm.config.schema import build, check_partial
from nemo_vlm.config.tools import TOOL_KEYS
from nemo_vlm.data.conversation import Conversation, SampleError
from nemo_vlm.data.formats import question_conversation
from nemo_vlm.data.media.files import MediaFiles
from nemo_vlm.data.media.images import image_bytes
from nemo_vlm.evaluation.answers import Answer
from nemo_vlm.generation.history import with_history
from nemo_vlm.parallel.environment import set_cuda_queues
from nemo_vlm.parallel.importing import importing_megatron
from nemo_vlm.resolve import load_config

if TYPE_CHECKING:
    from nemo_vlm.models.interface import VisionLanguageModel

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


@dataclass(frozen=True)
class Reply:
    """An answer with its confidence, as `ask(..., details=True)` returns it."""

    text: str
    confidence: float | None  # the probability of its least likely token
    field_confidence: dict[str, float]  # the same for each value of a JSON answer, by its path
    cut_off: bool  # whether it reached `max_new_tokens`


class LoadedModel:
    """A model that answers questions, as `nemo_vlm.load` returns it.

    In a parallel layout, every rank must build one and ask the same questions.

    Args:
        config: The settings.
        model: A model that is already built, to use in place of loading one.
    """

    def __init__(self, config: RunConfig, model: "VisionLanguageModel | None" = None) -> None:
        set_cuda_queues(config.strategy)
        # megatron-core warns of its missing extras.
        with warnings.catch_warnings(action="ignore"), importing_megatron():
            from nemo_vlm.generation.session import Session

        self.config = config
        self.session = Session(config, model)

    def ask(
        self,
        prompt: str | Sequence[str | Mapping[str, Any]] | None = None,
        *,
        image: Inputs = None,
        video: Inputs = None,
        system: str | None = None,
        history: Sequence[Mapping[str, Any]] | None = None,
        details: bool = False,
        **generation: Any,
    ) -> Any:
        """Returns the model's answer to one question, or a list of answers to a list of them.

        Args:
            prompt: The question. It defaults to the prompt that the run was trained on. In a list,
                each question is a string, or a dict of this argument and the next four.
            image: A path, a file's bytes or a PIL image, or a list of them. With a list of
                questions, a list has one entry for each question.
            video: A path or a file's bytes, or a list of them, likewise.
            system: Replaces the run's system message for this question. "" leaves the choice to the
                chat template.
            history: The chat's earlier messages, each a dict with a `role` and a `content`.
            details: Whether to return each answer as a `Reply`, and not as a string.
            **generation: Overrides of `generation.*` settings for this call, such as `top_p`.
        """
        for key in generation.keys() & TOOL_KEYS:
            raise UserError(
                f'Tools are set for a whole model. Pass "generation.{key}=..." to load().'
            )
        settings = asdict(self.config.generation) | generation
        settings["json_schema"] = schema_text(settings["json_schema"])
        check_partial(GenerationConfig, settings, "generation")
        resolve_paths({"generation": settings})
        config = replace(self.config, generation=build(GenerationConfig, settings, "generation"))
        check_config(config, training=False, runs_model=True)
        shared = {"image": image, "video": video, "system": system, "history": history}
        is_batch = isinstance(prompt, list | tuple)
        questions = _split_batch(prompt, shared) if is_batch else [shared | {"prompt": prompt}]
        answers = self._answer(questions, config.generation, is_batch)
        if not details and (cut_off := sum(answer.cut_off for answer in answers)):
            subject = f"{cut_off} answer(s) were" if is_batch else "The answer was"
            logging.getLogger(__name__).warning(
                "%s cut off. Raise generation.max_new_tokens to get all of it.", subject
            )
        replies = [
            Reply(each.prediction, each.confidence, each.field_confidence, each.cut_off)
            for each in answers
        ]
        results = replies if details else [reply.text for reply in replies]
        return results if is_batch else results[0]

    def _answer(
        self, questions: list[dict[str, Any]], settings: GenerationConfig, is_batch: bool
    ) -> list[Answer]:
        """Checks every question, and then answers `data.global_batch_size` of them at a time."""
        conversations, answers = [], []
        for number, question in enumerate(questions, start=1):
            try:
                conversations.append(self._conversation(**question))
            except UserError as error:
                where = f"Question {number} of {len(questions)}: " if is_batch else ""
                raise UserError(f"{where}{error}") from None
        size = self.config.data.global_batch_size
        with _sample_errors_as_user_errors():
            for start in range(0, len(conversations), size):
                answers += self.session.ask(conversations[start : start + size], settings, start)
        return answers

    def _conversation(
        self, image: Inputs, video: Inputs, system: Any, history: Any, prompt: Any = None
    ) -> Conversation:
        """Builds one question's conversation, and checks that it can be encoded."""
        _require_text("system", system)
        data = self.config.data if system is None else replace(self.config.data, system=system)
        with _sample_errors_as_user_errors():
            conversation = with_history(build_question(prompt, image, video, data), history, data)
            self.session.encoder.prompt(conversation)
        return conversation


def _split_batch(prompts: Any, shared: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the arguments of each question in a list, given those of the call."""
    questions = [dict(item) if isinstance(item, Mapping) else {"prompt": item} for item in prompts]
    for key in {key for question in questions for key in question} - {"prompt", *shared}:
        fix = f"It may have prompt, {', '.join(shared)}."
        if key in ("role", "content"):
            fix = "Give a chat's earlier messages as history=."
        raise UserError(f"A question in a list has the key {key!r}. {fix}")
    for key in ("image", "video"):
        if isinstance(files := shared[key], list | tuple):
            require(
                len(files) == len(questions),
                f"There are {len(questions)} questions, and {key} has {len(files)} entries. Give "
                "one for each question, which may be a list or None.",
            )
            questions = [{key: own} | each for own, each in zip(files, questions, strict=True)]
        else:  # only the first question would get the files of an iterator
            require(
                not isinstance(files, Iterator), f"With several questions, give {key} as a list."
            )
    return [shared | question for question in questions]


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
        fix = "Give several questions as a list of them, and earlier messages as history=."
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
