"""Runs a checkpoint's own processor, on real media or on blank ones of the same size."""

import copy
import inspect
import os
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from transformers import AutoConfig, AutoProcessor
from transformers.video_utils import VideoMetadata

from nemo_vlm.checkpoint.pretrained.new_tokens import tokens_added_since
from nemo_vlm.checkpoint.pretrained.sources import locate_model_files
from nemo_vlm.config.errors import UserError, first_line, require
from nemo_vlm.config.files import overlay
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.config.run import DataConfig
from nemo_vlm.config.schema import nearest
from nemo_vlm.data.conversation import Image, SampleError, Video
from nemo_vlm.data.encoding.sample import VisionInput
from nemo_vlm.data.encoding.vocabulary import append_tokens
from nemo_vlm.data.media.decode import read_frames, read_image
from nemo_vlm.models.media.sampling import count_frames, pick_frames
from nemo_vlm.models.transformers.spec import NEEDS_TRUST, PROCESSOR_KINDS, processor_settings

INSTALL_TORCHVISION = 'pip install ".[torchvision]"'
_REMEMBERED_SIZES = 512
_LARGE = 2**16  # a tensor with more values than this holds pixels or their mask


@dataclass(frozen=True)
class Processed:
    """A processor's output for one sequence.

    Attributes:
        ids: `[tokens]`.
        per_token: Further inputs with a value for each token, such as `token_type_ids`, each
            `[tokens, ...]`.
        media: The other inputs, such as `pixel_values`, as NumPy arrays.
    """

    ids: np.ndarray
    per_token: dict[str, np.ndarray]
    media: dict[str, Any]


def load_processor(model: ModelConfig) -> tuple[Any, Any]:
    """Returns transformers' config and processor of `model.pretrained`, as they are stored."""
    folder, trust = locate_model_files(model), model.trust_remote_code
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust)
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=trust)
    except Exception as error:  # a processor's constructor can raise anything
        require("trust_remote_code" not in str(error), NEEDS_TRUST)
        if "torchvision" in str(error).lower():
            raise UserError(
                f"The processor of {model.pretrained} needs torchvision. In nemo-vlm's "
                f"folder, run: {INSTALL_TORCHVISION}"
            ) from None
        raise UserError(
            f"transformers cannot load the processor of {model.pretrained} "
            f"({first_line(error)}). Name a vision-language model, or install or upgrade what "
            "that message names."
        ) from None
    require(
        hasattr(processor, "image_processor") and hasattr(processor, "tokenizer"),
        f"{model.pretrained} has no processor for both images and text. Name a "
        "vision-language model, or for a part of one use model=composed.",
    )
    if (assets := locate_model_files(model, assets=True)) != folder:  # an adapter's own tokenizer
        backend = processor.tokenizer.backend_tokenizer
        backend.add_tokens(tokens_added_since(assets, backend))
    return config, processor


class Processor:
    """Wraps the processor of `model.pretrained`, with the run's settings applied.

    Attributes:
        hf: transformers' processor.
        config: transformers' config of the model.
    """

    def __init__(self, model: ModelConfig, data: DataConfig) -> None:
        self._data, self._pid = data, os.getpid()
        self.config, self.hf = load_processor(model)
        if model.add_tokens:
            append_tokens(self.hf.tokenizer.backend_tokenizer, model.add_tokens)
        for kind, changes in processor_settings(model, data).items():
            self._change(kind, changes)
        self._blank_outputs: OrderedDict[Hashable, Any] = OrderedDict()
        self._blank_sizes: Hashable = None  # set during a call on blank media
        self._takes_meta = True  # until the image processor has failed on meta tensors
        self._media_keys: set[str] = set()  # the outputs of the image and video processors
        for kind in PROCESSOR_KINDS:
            if inner := getattr(self.hf, kind, None):
                inner.preprocess = partial(self._preprocess, inner.preprocess)

    def _change(self, kind: str, changes: dict[str, Any]) -> None:
        """Rebuilds the image or video processor with changed settings."""
        inner: Any = getattr(self.hf, kind, None)
        require(inner, f"model.{kind} does nothing, as this model has no {kind}. Remove it.")
        stored = inner.to_dict()
        known = {*stored, *getattr(inner.valid_kwargs, "__annotations__", ())}
        for key in changes.keys() - known:
            close = nearest(key, known)
            names = ", ".join(sorted(name for name in stored if not name.endswith("_type")))
            raise UserError(
                f"This model's {kind} has no setting {key}. "
                + (f"Did you mean {close}? " if close and "pixels" not in key else "")
                + f"Remove it, or set one of these under model.{kind}: {names}."
            )
        section = kind.replace("_processor", "s_kwargs")
        defaults = getattr(self.hf.valid_processor_kwargs, "_defaults", {}).get(section, {})
        fixed = getattr(self.hf, section, {}) | defaults
        for key in changes.keys() & fixed.keys():
            require(
                changes[key] == fixed[key],
                f"model.{kind}.{key} does nothing, as transformers' {type(self.hf).__name__} "
                f"always passes {fixed[key]!r}. Remove it.",
            )
        try:
            setattr(self.hf, kind, type(inner).from_dict(overlay(stored, changes)))
        except Exception as error:  # a processor's constructor can raise anything
            raise UserError(
                f"This model's {kind} rejects {changes} ({first_line(error)}). Correct it."
            ) from None

    @property
    def takes_video(self) -> bool:
        return hasattr(self.hf, "video_processor") and bool(getattr(self.hf, "video_token", None))

    @property
    def marks_answers(self) -> bool:
        """Whether `token_type_ids` is 1 for an answer, which follows a prompt that sees ahead."""
        return "suffix" in inspect.signature(self.hf.__call__).parameters

    @property
    def samples_frames(self) -> bool:
        """Whether the video processor chooses the frames, rather than `data.fps`."""
        inner = getattr(self.hf, "video_processor", None)
        return self._data.video_sampling != "fill" and bool(getattr(inner, "do_sample_frames", 0))

    def choose_frames(self, video: Video, limit: int) -> tuple[int, ...]:
        """Returns the indexes of at most `limit` frames of a video."""
        window, overrides = video.window, video.settings
        fps = overrides and overrides.fps
        wanted = overrides and overrides.nframes
        limit = min(limit, (overrides and overrides.max_frames) or self._data.max_frames)
        is_file = not isinstance(video.file, tuple)
        if self.samples_frames and is_file and not (fps or wanted):
            inner = self.hf.video_processor
            metadata = _metadata(video, None, len(window), video.window_seconds)
            try:
                picked = [int(i) for i in inner.sample_frames(metadata)]
            except ValueError:  # it asks for more frames than there are
                picked = list(range(len(window)))
            if 0 < len(picked) <= limit:
                return tuple(window[min(i, len(window) - 1)] for i in picked)
            wanted = limit
        seconds, times = video.window_seconds, video.times[window.start : window.stop]
        wanted = wanted or count_frames(len(window), seconds, fps or self._data.fps, limit)
        return tuple(window[i] for i in pick_frames(times, min(wanted, limit, len(window))))

    def __call__(self, text: str, media: Sequence[VisionInput], blank: bool = False) -> Processed:
        """Processes one sequence, or raises `SampleError`.

        Args:
            text: The rendered conversation, with the chat template's placeholders.
            media: Its images and videos, in order.
            blank: Whether to use blank media of the same sizes, and read no file. The tokens are
                then right, and so are the shapes of the other outputs.
        """
        if os.getpid() != self._pid:
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        arguments: dict[str, Any] = {"return_tensors": "pt"}
        if images := [item.media for item in media if isinstance(item.media, Image)]:
            pictures = [_picture(image, blank) for image in images]
            arguments["images"] = [pictures] if len(pictures) > 1 else pictures  # of one sequence
        if videos := [item for item in media if isinstance(item.media, Video)]:
            arguments["videos"] = [[_frames(video, blank) for video in videos]]
            arguments["video_metadata"] = [[_sampled_metadata(video) for video in videos]]
            arguments["do_sample_frames"] = False
        bos = self.hf.tokenizer.bos_token
        if bos and text.startswith(bos):  # as in `apply_chat_template`
            arguments["add_special_tokens"] = False
        sizes = tuple((item.transform.sizes, len(item.transform.frames)) for item in media)
        self._blank_sizes, self._calls = (sizes,) if blank and not videos else None, count()
        try:
            output = dict(self.hf(text=[text], **arguments))
        except Exception as error:  # a processor can raise anything
            raise SampleError(f"the model's processor rejects it: {first_line(error)}") from None
        finally:
            self._blank_sizes = None
        return self._sorted(output)

    def _sorted(self, output: dict[str, Any]) -> Processed:
        """Separates the inputs that have a value for each token from those of the media."""
        if (ids := output.pop("input_ids", None)) is None:
            raise SampleError("the model's processor returns no text tokens")
        for key in ("attention_mask", "labels", "position_ids"):  # the model derives these
            output.pop(key, None)
        per_token = {
            key: value[0].numpy()
            for key, value in output.items()
            if key not in self._media_keys and getattr(value, "shape", ())[:2] == ids.shape
        }
        media = {key: _to_numpy(value) for key, value in output.items() if key not in per_token}
        return Processed(ids[0].numpy(), per_token, media)

    def _preprocess(self, preprocess: Any, *arguments: Any, **settings: Any) -> Any:
        """Runs the image or video processor. Its output for blank images is remembered by size."""
        key = self._blank_sizes, next(self._calls)
        if self._blank_sizes is None or key not in self._blank_outputs:
            output = self._blank_sizes and self._only_shapes(preprocess, arguments, settings)
            output = output or preprocess(*arguments, **settings)
            self._media_keys.update(getattr(output, "keys", tuple)())
            if self._blank_sizes is None or isinstance(output, Tensor):
                return output
            output.update({name: _without_pixels(value) for name, value in output.items()})
            self._blank_outputs[key] = output
            if len(self._blank_outputs) > _REMEMBERED_SIZES:
                self._blank_outputs.popitem(last=False)
        self._blank_outputs.move_to_end(key)
        return copy.copy(self._blank_outputs[key])

    def _only_shapes(self, preprocess: Any, arguments: Any, settings: dict[str, Any]) -> Any:
        """Runs the image processor on the meta device, where resizing costs nothing.

        Returns None for a processor that needs real pixels, or that computes more from them.
        """
        if self._takes_meta:
            with suppress(Exception):  # a processor can raise anything
                output = preprocess(*_on_meta(arguments), **_on_meta(settings))
                output.update({name: _off_meta(name, value) for name, value in output.items()})
                return output
        self._takes_meta = False
        return None


def _picture(image: Image, blank: bool) -> PIL.Image.Image:
    return PIL.Image.new("RGB", (image.width, image.height)) if blank else read_image(image)


def _frames(item: VisionInput, blank: bool) -> np.ndarray:
    """Returns a video's chosen frames as `[frames, height, width, 3]`."""
    video: Any = item.media
    frames, size = item.transform.frames, (video.width, video.height)
    if blank:
        return np.zeros((len(frames), video.height, video.width, 3), dtype=np.uint8)
    return np.stack(list(map(np.asarray, read_frames(video, frames, size, PIL.Image.BICUBIC))))  # type: ignore[attr-defined]


def _sampled_metadata(item: VisionInput) -> VideoMetadata:
    video: Any = item.media
    return _metadata(video, list(item.transform.frames), len(video.times), video.duration)


def _metadata(video: Video, chosen: list[int] | None, frames: int, seconds: float) -> VideoMetadata:
    fps = frames / seconds
    return VideoMetadata(frames, fps, video.width, video.height, seconds, frames_indices=chosen)


def _on_meta(value: Any) -> Any:
    """Replaces the pictures in a call's arguments by meta tensors of the same size."""
    if isinstance(value, PIL.Image.Image):
        return torch.empty(3, value.height, value.width, dtype=torch.uint8, device="meta")
    if isinstance(value, dict):
        return {name: _on_meta(item) for name, item in value.items()}
    return type(value)(map(_on_meta, value)) if type(value) in (list, tuple) else value


def _off_meta(name: str, value: Any) -> Any:
    """Fills an output's meta tensors with ones, as some models take zeros for padding."""
    if type(value) in (list, tuple):
        return type(value)(_off_meta(name, item) for item in value)
    if not getattr(value, "is_meta", False):
        return value
    if not name.startswith("pixel_values"):
        raise ValueError(f"The values of {name} may matter.")
    return torch.ones((), dtype=value.dtype).expand(value.shape)


def _without_pixels(value: Any) -> Any:
    """Returns a large tensor as one repeated value, so that remembering it takes no memory."""
    if isinstance(value, list):
        return list(map(_without_pixels, value))
    if isinstance(value, Tensor) and value.numel() > _LARGE:
        return value.reshape(-1)[0].clone().expand(value.shape)
    return value


def _to_numpy(value: Any) -> Any:
    """Converts tensors to arrays, which go from a worker to the trainer without a copy."""
    if isinstance(value, list | tuple):
        return list(map(_to_numpy, value))
    if isinstance(value, Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    return value
