"""Reads whether an answer is desirable, as TRL, LLaMA-Factory and ms-swift store that for KTO."""

from dataclasses import replace
from typing import Any

from nemo_vlm.data.conversation import Conversation, SampleError
from nemo_vlm.data.formats.key_tracker import KeyTracker
from nemo_vlm.data.formats.pairs import REJECTED
from nemo_vlm.data.formats.values import RecordFields, is_empty, normalize_key

LABEL_KEYS = ("kto_tag", "label")
UNDESIRABLE = "marks the answer as one to avoid, which needs objective=kto"
_LABELS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
}


def as_label(value: Any) -> bool | None:
    """Returns whether a value marks an answer as desirable, or None if it is no such label."""
    return _LABELS.get(str(value).strip().lower())


def pop_label(record: RecordFields, tracker: KeyTracker) -> bool:
    """Pops the record's label, and returns whether it marks the answer as desirable."""
    key = next((key for key in LABEL_KEYS if not is_empty(record.get(key))), None)
    if key is None:
        raise tracker.missing_error("feedback needs true or false in label, or a rejected answer")
    value = record.pop(key)
    if (label := as_label(value)) is None:
        raise SampleError(f"{key} should be true or false, not {value!r:.60}")
    return label


def with_label(conversation: Conversation, label: bool) -> Conversation:
    """Returns the conversation with its label, which an objective reads as the field `label`."""
    return replace(conversation, is_desirable=label, fields=conversation.fields | {"label": label})


def is_pair(raw: Any) -> bool:
    """Returns whether a stored record has a rejected answer."""
    items = raw.items() if isinstance(raw, dict) else ()
    return any(normalize_key(key) in REJECTED and not is_empty(value) for key, value in items)


def unpair(pair: Conversation) -> Conversation:
    """Returns a pair as its desirable side, with each undesirable one in `also_rejected`."""
    assert pair.rejected
    rejected = (with_label(side, False) for side in (pair.rejected, *pair.also_rejected))
    return with_label(replace(pair, rejected=None, also_rejected=tuple(rejected)), True)
