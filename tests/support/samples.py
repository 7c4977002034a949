"""Small conversations, and what transformers should be given to read the same ones."""

import io
from dataclasses import replace

import numpy as np
import PIL.Image

from nemo_vlm.data.conversation import Conversation, Image, Turn, Video


def noise(width, height, seed=0):
    """An embedded PNG in which every pixel differs."""
    values = np.random.RandomState(seed).randint(256, size=(height, width, 3), dtype=np.uint8)
    file = io.BytesIO()
    PIL.Image.fromarray(values).save(file, "PNG", compress_level=0)
    return Image(file.getvalue(), width, height)


def noise_video(width, height, frames, fps=2.0, seed=0):
    files = tuple(noise(width, height, 1000 * seed + frame).file for frame in range(frames))
    return replace(unread_video(width, height, frames, fps), file=files)


def unread_video(width, height, frames, fps=2.0):
    """For tests that decode nothing."""
    return Video(b"", width, height, tuple(frame / fps for frame in range(frames)), frames / fps)


def opened(file):
    return PIL.Image.open(io.BytesIO(file))


def chat(*contents, system=None):
    """The user and the assistant in turn. Each content is a text or a tuple of parts."""
    turns = [Turn("system", (system,))] if system else []
    for place, content in enumerate(contents):
        parts = content if isinstance(content, tuple) else (content,)
        turns.append(Turn("assistant", parts, True) if place % 2 else Turn("user", parts))
    return Conversation(tuple(turns))


def as_messages(conversation):
    def part(value):
        if isinstance(value, str):
            return {"type": "text", "text": value}
        return {"type": "image" if isinstance(value, Image) else "video"}

    return [
        {"role": turn.role, "content": [part(value) for value in turn.parts]}
        for turn in conversation.turns
    ]


def with_data(config, **changes):
    return replace(config, data=replace(config.data, **changes))


def supervised_text(encoder, sample):
    return encoder.tokenizer.decode(sample.targets, control_tokens=True)


def whole_text(encoder, sample):
    return encoder.tokenizer.decode(sample.tokens, control_tokens=True)
