"""Keeps the record readers' signatures of release 0.1.0, which had no ledger of unread keys."""

from collections.abc import Callable, Collection, Sequence
from types import SimpleNamespace
from typing import Any, cast

from nemo_vlm.config.run import DataConfig
from nemo_vlm.data.conversation import Media, Turn
from nemo_vlm.data.formats.flat import flat_messages
from nemo_vlm.data.formats.ledger import Ledger
from nemo_vlm.data.formats.messages import MediaPart, Message, parse_messages
from nemo_vlm.data.formats.reader import pop_file
from nemo_vlm.data.formats.tags import Draft, fill_objects
from nemo_vlm.data.formats.turns import assemble_turns
from nemo_vlm.data.formats.values import Record


def with_plain_keys(value: Any, what: str) -> Record:
    fields = Ledger((), 1).open(value, "", what)
    return {key: item for key, item in fields.items() if not key.endswith(" (again)")}


def read_messages(turns: Any, nesting: int) -> list[Message]:
    return parse_messages(turns, "", Ledger((), nesting))


def row_messages(row: Record, names: Collection[str], data: DataConfig) -> list[Message]:
    return flat_messages(dict(row), names, data, Ledger((), data.limits.nesting))


def other_media(row: Record, data: DataConfig, is_flat: bool) -> tuple[list[Any], list[Any]]:
    return pop_file(dict(row), is_flat, row, Ledger((), data.limits.nesting))


def place_objects(drafts: Sequence[Draft], objects: Any, nesting: int) -> None:
    fill_objects(drafts, {"objects": objects}, Ledger((), nesting))


def assemble(
    messages: list[Message],
    images: Sequence[Media],
    videos: Sequence[Media],
    prompt: str | None,
    system: str | None,
    open_part: Callable[[MediaPart], Media],
    objects: Any,
    nesting: int,
) -> tuple[Turn, ...]:
    data = cast(DataConfig, SimpleNamespace(prompt=prompt, system=system))
    listed, record = {"image": images, "video": videos}, {"objects": objects}
    return assemble_turns(messages, listed, open_part, record, data, Ledger((), nesting))
