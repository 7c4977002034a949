"""Reads each form that a record can take into a `Conversation`."""

from collections.abc import Sequence

from nemo_vlm.config.run import DataConfig
from nemo_vlm.data.conversation import Conversation, Image, Turn, Video
from nemo_vlm.data.formats import tags
from nemo_vlm.data.formats.values import as_text


def question(
    prompt: str | None, images: Sequence[Image], videos: Sequence[Video], data: DataConfig
) -> Conversation:
    """Builds a conversation with no answer yet, laid out as a record's would be."""
    parts: tags.Draft = [as_text(prompt or data.prompt)]
    if images or videos:
        tags.place_media([parts], parts, images, videos)
    system = [Turn("system", (data.system,))] if data.system else []
    return Conversation((*system, Turn("user", tuple(part for part in parts if part != ""))))
