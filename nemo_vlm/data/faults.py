"""Decides whether the bad samples in indexed files stop the run, and words the error."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.run import DataConfig
from nemo_vlm.data.conversation import BadSample
from nemo_vlm.data.formats.feedback import UNDESIRABLE
from nemo_vlm.data.formats.flat import ONE_ITEM_LIST
from nemo_vlm.data.index_cache import FileIndex
from nemo_vlm.data.media.files import ABSENT, MISSING, stamp
from nemo_vlm.data.notices import Notices
from nemo_vlm.data.record_files import media_root

_CAUSES_SHOWN = 5
_BARE_KEY = re.compile(r"[a-z][a-z0-9_.]*")  # needs no quotes on the command line


def bad_samples_of(indexes: Sequence[FileIndex]) -> list[BadSample]:
    """Returns the files' bad samples. A file that is listed twice counts once."""
    files = {index.key: index for index in indexes}.values()
    return [BadSample(str(index.path), *bad) for index in files for bad in index.bad_records]


def notices_of(indexes: Sequence[FileIndex]) -> Notices:
    """Returns the merged notices of the files. A file that is listed twice counts once."""
    return Notices.merge(list({index.key: index.notices for index in indexes}.values()))


def format_bad_samples(bad_samples: Sequence[BadSample]) -> str:
    """Returns a `file:line: cause` line for the first few bad samples, and counts the rest."""
    lines = [f"  {bad.file}:{bad.line}: {bad.cause}" for bad in bad_samples[:_CAUSES_SHOWN]]
    if len(bad_samples) > _CAUSES_SHOWN:
        lines.append(f"  and {len(bad_samples) - _CAUSES_SHOWN:,} more")
    return "\n".join(lines)


def validate_indexes(key: str, indexes: Sequence[FileIndex], data: DataConfig) -> None:
    """Raises a `UserError` if the indexed files cannot be trained on.

    That is so if a file is unreadable, if there are no usable samples or too many bad ones, or if a
    whole file seems to be misread.

    Args:
        key: The config key that named the files, such as `data.train`.
        indexes: The index of each file.
        data: The data config.
    """
    files = list({index.key: index for index in indexes}.values())
    for index in files:
        if index.read_error:
            raise UserError(f"Cannot read {index.path} ({key}): {index.read_error}.")
    usable = sum(len(index.rows) for index in files)
    bad = sum(len(index.bad_records) for index in files)
    if usable and bad / (usable + bad) <= data.max_bad_fraction:
        for index in files:
            if message := whole_file_error(index, data):
                raise UserError(message)
        return
    if not bad:
        raise UserError(f"{key} has no records: {files[0].path} is empty.")
    for index in files:
        if message := media_root_error(index, data):
            raise UserError(message)
    causes = format_bad_samples(bad_samples_of(files))
    if not usable:
        raise UserError(f"{key} has no usable sample among its {bad:,} record(s):\n{causes}")
    raise UserError(
        f"{bad:,} of the {usable + bad:,} records of {key} are bad, more than "
        f"data.max_bad_fraction={data.max_bad_fraction:g}:\n{causes}\n"
        "nemo-vlm-check-data lists them all. Fix them, or raise data.max_bad_fraction."
    )


def whole_file_error(index: FileIndex, data: DataConfig) -> str | None:
    """Returns an error message if a file's usable records would be misread, or else None."""
    return (
        unread_media_error(index, data)
        or one_item_list_error(index, data)
        or class_label_error(index, data)
    )


def class_label_error(index: FileIndex, data: DataConfig) -> str | None:
    """Returns an error message if `label` holds classes, of which class 0 would be skipped."""
    skips_some = any(UNDESIRABLE in cause for _, cause in index.bad_records)
    if not skips_some or "label" not in index.notices.unread or data.has_first_rules:
        return None
    return (
        f"In {index.path}, a label of 0, no or false would mark an answer as one to avoid, but "
        "label has other values too. If it is a class, add label to data.ignore."
    )


def unread_media_error(index: FileIndex, data: DataConfig) -> str | None:
    """Returns an error message if a file has no media but has unread keys, or else None.

    One of those keys may hold the images, and training on the text alone would look like success.
    """
    if len(index.links) or not index.notices.unread or "*" in data.ignore:
        return None
    keys = (*data.ignore, *index.notices.unread)
    listed = ",".join(
        key if _BARE_KEY.fullmatch(key) else QuotedString(key, Quote.double).with_quotes()
        for key in keys
    )
    return "\n".join(
        [
            f"No sample of {index.path} has an image or a video, and these keys are not read:",
            *index.notices.unread_lines(),
            "If one holds the media, name it in data.columns.image or data.columns.video. "
            f"To train on the text alone, add {shlex.quote(f'data.ignore=[{listed}]')}",
        ]
    )


def one_item_list_error(index: FileIndex, data: DataConfig) -> str | None:
    """Returns an error message if every answer is a one-item list, as in ChartQA, or else None."""
    tally = index.notices.warnings.get(ONE_ITEM_LIST)
    if not tally or tally.count < len(index.rows) or data.has_first_rules:
        return None
    (column,) = data.columns.answer or ("answer",)
    return (
        f"Every answer in {index.path} is a list of one item, which would be trained on as JSON, "
        f"brackets included. To train on the item, set data.columns.answers={column} in place of "
        "data.columns.answer. To train on the list, store it as text."
    )


def media_root_error(index: FileIndex, data: DataConfig) -> str | None:
    """Returns an error message if none of a file's media can be found, or else None.

    The message suggests a `data.media_root` if a nearby folder has the first missing file.
    """
    if (index.media.stamps != ABSENT).any():
        return None
    causes = (cause for _, cause in index.bad_records if cause.startswith(MISSING))
    tried = [Path(cause.removeprefix(MISSING)) for cause in list(dict.fromkeys(causes))[:3]]
    if not tried:
        return None
    root = Path(media_root(index.path, data))
    fix = "Set data.media_root to the folder where these paths start."
    if tried[0].is_relative_to(root):
        name, data_folder = tried[0].relative_to(root), index.path.parent
        nearby = (data_folder, Path.cwd(), root.parent, data_folder / "images", root / "images")
        if likely_root := next(
            (folder for folder in nearby if stamp(folder / name) != ABSENT), None
        ):
            fix = f"Set data.media_root={likely_root}, which has the first of them."
    paths = "\n".join(f"  {path}" for path in tried)
    return f"None of the media that {index.path} names can be found. Tried:\n{paths}\n{fix}"
