"""Converts what a tool returns to the text and images that the model will see."""

import io
import math
import os
from pathlib import Path
from typing import Any, NamedTuple, Self

import PIL.Image
import PIL.ImageOps

from nemo_vlm.config.run import DataLimits
from nemo_vlm.data.conversation import Image
from nemo_vlm.data.media.decode import read_image
from nemo_vlm.data.media.headers import read_image_header

Parts = tuple[str | Image, ...]

# No model reads more pixels than this, and every rank of a replica gets a copy of the image.
MAX_PIXELS = 4096**2
_MAX_IMAGES = 64
_CHARACTERS_PER_TOKEN = 64  # longer text is rejected without tokenizing it
_MAX_ERROR_CHARACTERS = 1000
TOO_LONG = "The result is too long."


class ToolResult(NamedTuple):
    """The outcome of one call."""

    name: str
    parts: Parts
    failed: bool = False

    @classmethod
    def error(cls, name: str, message: str) -> Self:
        """Returns the result that tells the model of a failure, in TRL's form."""
        return cls(name, (str({"error": message[:_MAX_ERROR_CHARACTERS]}),), failed=True)

    def as_message(self) -> dict[str, Any]:
        """Returns the `tool` message that TRL would pass to a reward."""
        content: Any = [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "image", "image": read_image(part)}
            for part in self.parts
        ]
        if [part["type"] for part in content] == ["text"]:
            content = self.parts[0]
        return {"role": "tool", "name": self.name, "content": content}


def as_parts(returned: Any, max_tokens: int, limits: DataLimits) -> Parts:
    """Returns the parts of a tool's result or an environment's observation.

    Args:
        returned: A list of content parts, a PIL image, or any other value, which becomes its `str`.
        max_tokens: The room for it. Text that is far longer raises a `ValueError`.
        limits: An image that exceeds these raises a `ValueError` too.
    """
    if isinstance(returned, PIL.Image.Image):
        returned = [{"type": "image", "image": returned}]
    is_content = isinstance(returned, list) and returned and all(map(_is_part, returned))
    content = returned if is_content else [{"type": "text", "text": returned}]
    texts = {n: str(part["text"]) for n, part in enumerate(content) if part["type"] == "text"}
    characters, images = sum(map(len, texts.values())), len(content) - len(texts)
    if characters > _CHARACTERS_PER_TOKEN * max_tokens or images > _MAX_IMAGES:
        raise ValueError(TOO_LONG)
    return tuple(
        # Half a surrogate pair, which a model's JSON can hold, is not valid text.
        texts[n].encode(errors="replace").decode() if n in texts else _image(part["image"], limits)
        for n, part in enumerate(content)
    )


def _is_part(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") in ("text", "image") and item["type"] in item


def _image(source: Any, limits: DataLimits) -> Image:
    """Returns a PIL image, a file's bytes or a local file as an image that holds its contents."""
    if isinstance(source, str | os.PathLike | bytes):
        file = source if isinstance(source, bytes) else Path(source)
        source = read_image(read_image_header(file, limits))
    if not isinstance(source, PIL.Image.Image):
        raise ValueError(f"An image must be a PIL image or a file, not {type(source).__name__}.")
    pixels = source.width * source.height
    if not 0 < pixels <= limits.image_megapixels * 1e6:
        raise ValueError(f"An image of {source.width}x{source.height} pixels cannot be shown.")
    if pixels > MAX_PIXELS:
        scale = math.sqrt(MAX_PIXELS / pixels)
        size = math.ceil(source.width * scale), math.ceil(source.height * scale)
        source = source.resize(size, reducing_gap=2)
    upright, contents = PIL.ImageOps.exif_transpose(source), io.BytesIO()
    upright.save(contents, "TIFF" if source.mode in ("CMYK", "F") else "PNG", compress_level=1)
    return Image(contents.getvalue(), *upright.size)
