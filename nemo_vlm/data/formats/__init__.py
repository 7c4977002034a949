"""Reads records, in a built-in or a user-defined format, into `Conversation`s.

`registry.py` lists the formats, and `reader.py` has the steps that they share.
"""

from collections.abc import Sequence

from nemo_vlm.config.run import DataConfig
from nemo_vlm.data.conversation import Conversation, Image, Pages, Turn, Video
from nemo_vlm.data.formats import tags
from nemo_vlm.data.formats.values import as_text


def question_conversation(
    prompt: str | None, images: Sequence[Pages | Image], videos: Sequence[Video], data: DataConfig
) -> Conversation:
    """Builds a conversation that has a question but no answer yet, for generation.

    The media are placed as they are in a data record: at their `<image>` and `<video>` tags, or
    else before the text. `data.prompt` is used if `prompt` is empty.
    """
    parts: tags.Draft = [as_text(prompt or data.prompt)]
    if images or videos:
        tags.place_media([parts], parts, images, videos)
    system = [Turn("system", (data.system,))] if data.system else []
    return Conversation(
        (*system, Turn("user", tuple(part for part in tags.flatten(parts) if part != "")))
    )
