"""Calls the preset or the user's function that `data.augment` names, repeatably."""

import inspect
import math
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
from PIL.Image import Image as Picture
from PIL.Image import Resampling

from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.user_code import describe_error, import_function
from nemo_vlm.data.augment.presets import PRESETS, Boxes
from nemo_vlm.data.conversation import Augmentation, SampleError

_CONTRACT = "a function that takes a PIL image and returns one"
_TRIALS = 8


class _Function(NamedTuple):
    call: Callable[..., Any]
    keywords: frozenset[str]  # which of `boxes` and `rng` it takes


@cache
def _load(name: str) -> _Function:
    require(
        name in PRESETS or "." in name or ":" in name,
        f"data.augment={name} is not a preset. Use {' or '.join(PRESETS)}, or give the import "
        f"path of {_CONTRACT}.",
    )
    function = PRESETS.get(name) or import_function(name, f"data.augment={name}", _CONTRACT)
    keywords: frozenset[str] = frozenset()
    with suppress(ValueError):  # a function written in C may have no signature
        keywords = frozenset(inspect.signature(function).parameters) & {"boxes", "rng"}
    return _Function(function, keywords)


def augment(picture: Picture, augmentation: Augmentation) -> tuple[Picture, Boxes]:
    """Returns an augmented RGB picture of the same size and its boxes, or raises `SampleError`."""
    function, size = _load(augmentation.name), picture.size
    setting = f"data.augment={augmentation.name}"
    boxes = np.array(augmentation.boxes or (), np.float64).reshape(-1, 4)
    if len(boxes) and "boxes" not in function.keywords:
        raise SampleError(
            f"{setting} cannot move this sample's boxes; give it an argument called boxes, and "
            "return (image, boxes)"
        )
    scale = min(math.sqrt(augmentation.max_pixels / math.prod(size)), 1)
    picture, boxes = _resize(picture, boxes, tuple(math.ceil(side * scale) for side in size))
    arguments = {
        "boxes": None if augmentation.boxes is None else boxes.copy(),
        "rng": np.random.default_rng(augmentation.seed),
    }
    with seeded_globals(augmentation.seed):
        try:
            result = function.call(picture, **{key: arguments[key] for key in function.keywords})
        except MemoryError:  # not the sample's fault: another rank may have room for it
            raise
        except Exception as error:
            raise SampleError(f"{setting} raised {describe_error(error)}") from None
    if "boxes" in function.keywords:
        result, boxes = _split_result(result, len(boxes), setting)
    if not (isinstance(result, Picture) and result.width and result.height):
        raise SampleError(f"{setting} returned {result!r:.60}; it must return a PIL image")
    return _resize(result if result.mode == "RGB" else result.convert("RGB"), boxes, size)


def check_function(name: str) -> None:
    """Raises `UserError` unless the function gives the same result twice from one seed.

    An image may be augmented several times, for its boxes and on each rank that shares it.
    """
    _load(name)
    pixels = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)
    for seed in range(0 if name in PRESETS else _TRIALS):
        with suppress(SampleError):  # it may only suit the user's own images
            trial = Augmentation(name, (seed,), pixels.size)
            first, again = (augment(PIL.Image.fromarray(pixels), trial)[0] for _ in range(2))
            if first != again:
                raise UserError(
                    f"data.augment={name} gives different images for one seed. Give it an "
                    "argument called rng, and draw from that NumPy generator or seed your library "
                    "with it."
                )


def _split_result(result: Any, count: int, setting: str) -> tuple[Any, Boxes]:
    """Returns the image and the `[count, 4]` boxes that a function returned."""
    with suppress(TypeError, ValueError):
        image, boxes = result
        boxes = np.array(() if boxes is None else boxes, np.float64).reshape(count, 4)
        if np.isfinite(boxes).all():
            return image, np.sort(boxes.reshape(count, 2, 2), axis=1).reshape(count, 4)
    raise SampleError(
        f"{setting} must return (image, boxes), with a row for each of {count} box(es)"
    )


def _resize(picture: Picture, boxes: Boxes, size: Any) -> tuple[Picture, Boxes]:
    if picture.size == size:
        return picture, boxes
    scale = np.tile(np.divide(size, picture.size), 2)
    return picture.resize(size, Resampling.BICUBIC), boxes * scale


@contextmanager
def seeded_globals(seed: tuple[int, ...]) -> Iterator[None]:
    """Seeds the global generators that users' code draws from, and restores them afterwards."""
    number = int(np.random.SeedSequence(seed).generate_state(1)[0])
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(number)
        np.random.seed(number)
        if torch := sys.modules.get("torch"):  # only its CPU generator: a worker has no GPU
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(number)
        yield
