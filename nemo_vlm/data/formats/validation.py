"""Rejects records that can be parsed but should not be trained on."""

from collections.abc import Collection
from typing import Any

from nemo_vlm.data.conversation import SampleError
from nemo_vlm.data.formats.feedback import LABEL_KEYS, UNDESIRABLE, as_label
from nemo_vlm.data.formats.messages import Message
from nemo_vlm.data.formats.values import RecordFields, is_empty, normalize_key
from nemo_vlm.data.formats.writer import CUT_OFF

_AUDIO_KEYS = ("audio", "audio_path", "audio_url")


def check_not_cut_off(cut_off: Any, record_kind: str) -> None:
    """Raises if the record's `cut_off` flag is set, unless only its prompt is used."""
    if cut_off is True and record_kind != "prompts":
        raise SampleError(
            "the answer was cut off, and would teach the model to stop there; complete it and "
            f"remove {CUT_OFF}, or set data.ignore=[{CUT_OFF}]"
        )


def check_no_audio(record: RecordFields, ignored: Collection[str]) -> None:
    """Raises if the record has audio. `ignored` holds the keys in `data.ignore`."""
    # Runs of data rules version 1 rejected only `audios`, and they resume with "*" ignored.
    for key in ("audios",) if "*" in ignored else ("audios", *_AUDIO_KEYS):
        if key in record and not is_empty(record[key]):
            raise SampleError(
                f"audio is not supported, and the record has {key}; "
                f"to train without it, add {key} to data.ignore"
            )


def check_kto_label(record: RecordFields, any_spelling: bool) -> None:
    """Raises if a KTO label marks the answer as undesirable, and pops one that does not.

    Args:
        record: The record's unread keys.
        any_spelling: Whether 0, 1, no and yes are such labels, besides false and true.
    """
    for key in filter(record.__contains__, LABEL_KEYS):
        text = normalize_key(str(record[key]))
        label = as_label(text) if any_spelling or text in ("true", "false") else None
        if label is False:
            raise SampleError(
                f"{key}: {text} {UNDESIRABLE}; if it means something else, add {key} to data.ignore"
            )
        if label:
            del record[key]


def check_has_answers(messages: list[Message]) -> None:
    """Raises if no assistant turn is supervised, or if a supervised one is empty."""
    answers = [message for message in messages if message.supervised]
    if not answers:
        unsupervised = any(message.role == "assistant" for message in messages)
        reason = "every assistant turn has loss: false" if unsupervised else "no assistant turn"
        raise SampleError(f"no assistant text to learn from: {reason}")
    for message in answers:
        if not message.tool_calls and all(map(is_empty, message.content)):
            cause = "has only reasoning" if message.reasoning else "is empty"
            raise SampleError(f"no assistant text: an answer {cause}")
