"""A flat record, such as a table's row: a question and an answer in columns."""

import json
from collections.abc import Collection
from typing import Any

from nemo_vlm.config.run import Columns, DataConfig
from nemo_vlm.data.conversation import BadSample
from nemo_vlm.data.formats.messages import TURN_KEYS, Message, read_messages
from nemo_vlm.data.formats.values import Record, as_text, is_empty, plain_name, unpacked
from nemo_vlm.data.media.files import IMAGE_SUFFIXES, STILL_STARTS, VIDEO_SUFFIXES

IMAGE_KEYS = ("image", "images", "image_path", "image_url", "img")
VIDEO_KEYS = ("video", "videos", "video_path")
FILE_KEYS = ("file_name", "filename", "file")  # an image or a video, by its extension
QUESTION_KEYS = ("question", "prompt", "query", "instruction")
ANSWER_KEYS = ("answer", "response", "completion", "caption", "output")


def named_columns(columns: Columns) -> list[str]:
    question = [columns.question] if columns.question else []
    return [*(columns.image or ()), *(columns.video or ()), *question, *(columns.answer or ())]


def known_columns(columns: Columns) -> set[str]:
    usual = (*TURN_KEYS, *IMAGE_KEYS, *VIDEO_KEYS, *FILE_KEYS, *QUESTION_KEYS, *ANSWER_KEYS)
    return {*usual, *map(plain_name, named_columns(columns))}


def columns_fault(names: Collection[str], data: DataConfig) -> str | None:
    """Why rows with these plain column names cannot be read, if they cannot."""
    columns = data.columns
    absent = [name for name in named_columns(columns) if plain_name(name) not in names]
    if any(key in names for key in TURN_KEYS) and not columns.answer:
        return None
    is_asked = columns.question or data.prompt or any(key in names for key in QUESTION_KEYS)
    if absent:
        fault = f"data.columns names {absent[0]!r}, which is not there"
    elif not columns.answer and not any(key in names for key in ANSWER_KEYS):
        fault = "no conversations, messages, answer or caption; set data.columns.answer"
    elif not is_asked and (columns.answer or "caption" not in names):
        fault = "no question; set data.columns.question, or data.prompt to ask every row the same"
    else:
        return None
    return f"{fault} (found: {', '.join(filter(None, names)):.200})"


def row_messages(row: Record, names: Collection[str], data: DataConfig) -> list[Message]:
    """`names` has the row's null columns too."""
    if fault := columns_fault(names, data):
        raise BadSample(fault)
    columns = data.columns
    question = _cell(row, names, [columns.question] if columns.question else QUESTION_KEYS)
    is_alpaca = "input" in row and question is not None and question is row.get("instruction")
    if is_alpaca and "input" not in known_columns(columns):
        question = "\n".join(filter(None, [as_text(question), as_text(row["input"])]))
    if columns.answer and len(columns.answer) > 1:
        fields = {name: row.get(plain_name(name)) for name in columns.answer}
        filled = not all(map(is_empty, fields.values()))
        answer = json.dumps(fields, ensure_ascii=False, default=str) if filled else ""
    else:
        answer = _cell(row, names, columns.answer or ANSWER_KEYS)
    nesting = data.limits.nesting
    return [
        *_history(row.get("history"), nesting),
        *_asking(question, nesting),
        Message("assistant", [as_text(answer)], True),
    ]


def _history(history: Any, nesting: int) -> list[Message]:
    """LLaMA-Factory's and ms-swift's earlier pairs of a question and an answer."""
    if isinstance(history, str) and history.startswith("[["):
        history = unpacked(history, nesting)
    if not isinstance(history, list):
        return []  # a column that only shares the name, such as a patient's
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadSample(f"history should be [question, answer] pairs, not {history!r:.60}")
    return read_messages([{"user": q, "assistant": a} for q, a in history], nesting)


def _asking(question: Any, nesting: int) -> list[Message]:
    """TRL's prompt is a list of turns, none of which it trains on."""
    if is_empty(question) or not isinstance(question, list | dict):
        return [Message("user", [as_text(question)])]
    if isinstance(question, dict) or not all(isinstance(turn, dict) for turn in question):
        raise BadSample(f"a question should be text or a list of turns, not {question!r:.60}")
    messages = read_messages(question, nesting)
    for message in messages:
        message.supervised = False
    return messages


def _cell(row: Record, names: Collection[str], keys: Collection[str]) -> Any:
    return next((row.get(key) for key in map(plain_name, keys) if key in names), None)


def other_media(row: Record, data: DataConfig, is_flat: bool) -> tuple[list[Any], list[Any]]:
    """The images and videos of a record that has none of the usual media columns."""
    for key in FILE_KEYS:
        if not is_empty(name := row.get(key)) and (is_flat or _is_media(name)):
            is_video = plain_name(str(name)).endswith(VIDEO_SUFFIXES)
            return ([], [name]) if is_video else ([name], [])
    for key, value in row.items():
        if _is_media(value) and key not in known_columns(data.columns) and (is_flat or key != "id"):
            # Training on the text alone would look like success.
            raise BadSample(
                f"column {key!r} holds media but is not read; name it in data.columns.image "
                "or data.columns.video"
            )
    return [], []


def _is_media(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and _is_media(value[0])
    if isinstance(value, dict):
        return "bytes" in value
    if isinstance(value, str):
        suffixes = IMAGE_SUFFIXES + VIDEO_SUFFIXES
        return plain_name(value[-8:]).endswith(suffixes) or value.startswith("data:image/")
    return isinstance(value, bytes) and value.startswith(STILL_STARTS)
