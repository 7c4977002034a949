"""Puts the earlier messages of a chat before a question, for `ask(history=...)`."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.run import Columns, DataConfig, QuestionsConfig
from nemo_vlm.data.conversation import Conversation, Turn
from nemo_vlm.data.formats.reader import RecordReader
from nemo_vlm.data.media.files import MediaFiles
from nemo_vlm.data.readers.in_memory import to_json_types


def with_history(question: Conversation, history: Any, data: DataConfig) -> Conversation:
    """Returns the conversation in which `question` follows `history`, or raises `SampleError`.

    Args:
        question: A conversation that ends with the user's turn.
        history: Messages as a data record has them, or None.
        data: Supplies `media_root`, and the system message if the history has none.
    """
    if history is None:
        return question
    require(
        isinstance(history, list | tuple) and all(isinstance(item, dict) for item in history),
        'history must be a list of messages, such as [{"role": "user", "content": "Hi"}].',
    )
    try:
        # A last user turn keeps the reader from taking the history's last answer for a label.
        messages = to_json_types([*history, {"role": "user", "content": "?"}])
    except (TypeError, OSError) as error:
        raise UserError(f"history cannot be used: {error}.") from None
    no_columns: Any = {field.name: None for field in fields(Columns)} | {"inherited": ()}
    data = replace(QuestionsConfig(**vars(data)), columns=Columns(**no_columns), format="messages")
    reader = RecordReader(data, MediaFiles(data), data.media_root or str(Path.cwd()))
    earlier = reader.read({"messages": messages})
    require(not earlier.unread, f"history has keys that are not read: {', '.join(earlier.unread)}.")
    # The empty answer marks where the prompt ends.
    return Conversation((*earlier.turns[:-2], question.turns[-1], Turn("assistant", ())))
