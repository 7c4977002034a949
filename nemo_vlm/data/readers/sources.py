"""Expands the config's files, folders and globs into a list of data files."""

import glob
import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.paths import absolute, with_literal_brackets
from nemo_vlm.config.run import DataConfig, DataSource, QuestionsConfig
from nemo_vlm.data.media.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from nemo_vlm.data.readers import SUFFIXES

logger = logging.getLogger(__name__)

# The words in a file's name from which Hugging Face datasets infers its split.
SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "dev", "val"},
    "test": {"test", "testing", "eval", "evaluation"},
}
CONFIG_FILE = "config.json"  # Hugging Face datasets never treats this as a data file
_COMPOUND_SPLIT_WORD = re.compile(r"\A(train|test|val|dev|eval)(?:set|data|dev|[ab])\Z")
_HELD_OUT = SPLIT_WORDS["validation"] | SPLIT_WORDS["test"]
# Metadata and cache files that Hugging Face datasets and LLaMA-Factory write beside data files.
_NOT_RECORDS = re.compile(r"(dataset_(infos?|dict)|state)\.json|cache-[0-9a-f]{16}.*\.arrow")
# Metadata files that WebDataset writers put beside the shards.
_SHARD_LISTS = ("_info.json", "sizes.json", "wids-meta.json")


@dataclass(frozen=True)
class SourceFile:
    """Describes one data file of a source, and how much of it to use."""

    path: Path  # absolute; symlinks are not resolved, as the media are beside the link
    weight: float  # how many times an epoch holds each of its samples
    window: range | None = None  # the indexes of the records to use; None uses all


def find_files(
    source: DataSource, key: str, data: DataConfig, leave_out: Collection[SourceFile] = ()
) -> list[SourceFile]:
    """Lists the data files of a local source, or raises `UserError`.

    Args:
        source: A file, a folder or a glob, with its weight.
        key: "data.train" or "data.val". It selects the split and appears in messages.
        data: The data config.
        leave_out: Files to drop from a folder or a glob, such as the validation files.
    """
    excluded, paths = {file.path for file in leave_out}, _expand(source.path, key)
    paths = [path for path in paths if path not in excluded] or paths
    if not (data.has_first_rules or isinstance(data, QuestionsConfig)):
        paths = [path for path in paths if path.name != CONFIG_FILE] or paths
        paths = _drop_other_splits(paths, source.path, key)
        _check_no_duplicates(paths, f"{key}={source.path}")
    return [SourceFile(path, source.weight) for path in paths]


def _drop_other_splits(paths: list[Path], pattern: str, key: str) -> list[Path]:
    """Drops the files that belong to other splits, as one folder often holds them all.

    Only the parts of a path that are not in the user's pattern count. An ambiguous name raises
    `UserError`.
    """
    pattern_path, train = absolute(pattern), SPLIT_WORDS["train"]
    words = {
        path: set().union(*map(_words, _parts_not_in_pattern(pattern_path, path))) for path in paths
    }
    unwanted = _HELD_OUT if key == "data.train" else train
    if not pattern_path.is_dir():  # a file, or a glob such as test-*.jsonl
        unwanted = unwanted - _words(pattern_path.name)
    dropped = [path for path in paths if words[path] & unwanted]
    kept = [path for path in paths if path not in dropped]
    # blood_test.csv names a split only if it is beside a file such as blood_train.csv.
    has_counterpart = any(words[path] & (train | _HELD_OUT) for path in kept)
    for path in dropped:
        is_clear = has_counterpart or words[path] <= unwanted | {"data", "of", "set", "split"}
        is_clear &= not (words[path] & train and words[path] & _HELD_OUT)
        require(
            kept and is_clear,
            f"{key}={pattern} includes {path}, whose name suggests another split. Name the files "
            f"that you mean, as in {key}='[a.jsonl,b.jsonl]', or move that one away.",
        )
    if dropped and os.environ.get("RANK", "0") == "0":
        names = ", ".join(path.name for path in dropped)
        logger.info("%s leaves out the files of other splits: %.300s", key, names)
    return kept


def _words(name: str) -> set[str]:
    """Returns the words of a file's or a folder's name, without its extensions."""
    stem = _stem(name) if is_data_file(name) else name
    return {
        _COMPOUND_SPLIT_WORD.sub(r"\1", word) for word in re.findall(r"[^\W\d_]+", stem.lower())
    }


def _parts_not_in_pattern(pattern: Path, path: Path) -> list[str]:
    """Returns the parts of a path that the pattern does not spell out."""
    return [
        part
        for part, pattern_part in zip_longest(path.parts, pattern.parts)
        if part and part != pattern_part
    ]


def _stem(name: str) -> str:
    """Returns a file name without its extension, and without `.gz`."""
    return name.removesuffix(".gz").rpartition(".")[0]


def _check_no_duplicates(paths: list[Path], setting: str) -> None:
    """Raises if two files differ only in their extension, as they may hold the same records."""
    first: dict[tuple[Path, str], Path] = {}
    for path in paths:
        other = first.setdefault((path.parent, _stem(path.name)), path)
        require(
            other == path,
            f"{setting} includes both {other.name} and {path.name}, which may hold the same "
            "records. Name the files that you mean, or move one away.",
        )


def media_records(
    pattern: str, data: DataConfig, leave_out: Callable[[Path], bool]
) -> list[dict[str, str]]:
    """Returns a record for each image, PDF and video in a folder or a glob without data files.

    Logs a warning about any other files.

    Args:
        pattern: The folder or glob.
        data: The data config, whose `prompt` is the question about each file.
        leave_out: Returns True for a data file that does not count, such as earlier output.

    Returns:
        Records with an `id` and an `image` or a `video`. The list is empty if `pattern` has data
        files or no media.
    """
    path = absolute(pattern)
    if "://" in pattern:
        return []
    matches = [path] if path.exists() else _glob(pattern)
    files = [
        file for match in matches for file in (_visible_files(match) if match.is_dir() else [match])
    ]
    media = sorted(p for p in files if p.name.lower().endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES))
    if not media or not all(map(leave_out, _data_files(files))):
        return []
    require(data.prompt, f"There is no question to ask about the files of {pattern}. Add prompt=.")
    other_files = sorted({p for p in files if p.is_file()} - {*media, *_data_files(files)})
    other_files = [file for file in other_files if file.suffix != ".skipped"]  # our log
    if other_files and os.environ.get("RANK", "0") == "0":
        logger.warning(
            "%s file(s) of %s are not images, PDFs or videos, and get no answer: %.300s",
            *(f"{len(other_files):,}", pattern, ", ".join(file.name for file in other_files)),
        )
    root = path if path.is_dir() else os.path.commonpath([file.parent for file in media])
    return [
        {"id": str(file.relative_to(root)), kind: str(file)}
        for file in media
        for kind in ["video" if file.name.lower().endswith(VIDEO_SUFFIXES) else "image"]
    ]


def _expand(pattern: str, key: str) -> list[Path]:
    """Returns the data files that a file name, a folder or a glob stands for."""
    if "://" in pattern:
        raise UserError(
            f"{key}={pattern}: web addresses are not fetched. Download the files first."
        )
    path = absolute(pattern)
    if path.is_file():
        return [path]
    if path.is_dir():
        files = _folder_data_files(path)
    elif path.exists():
        raise UserError(f"{key}={pattern} is a pipe or a device. Save the records to a file.")
    else:
        if not (matches := _glob(pattern)):
            raise UserError(f"{key}={pattern}: no such file (looked for {path}).")
        files = _data_files(matches) or [p for p in matches if p.is_file()]
        files = files or [file for folder in matches for file in _folder_data_files(folder)]
    if not files:
        raise UserError(f"{key}={pattern} holds no file of records ({', '.join(SUFFIXES)}).")
    return files


def _glob(pattern: str) -> list[Path]:
    """Returns the sorted absolute paths that match the pattern, expanding `~` and `**`."""
    literal = with_literal_brackets(os.path.expanduser(pattern))  # noqa: PTH111
    names = glob.glob(literal, recursive=True)  # noqa: PTH207
    return sorted(Path(os.path.abspath(name)) for name in names)  # noqa: PTH100


def _folder_data_files(folder: Path) -> list[Path]:
    """Lists a folder's data files or, only if it has none, those of its subfolders.

    Subfolders often hold the media.
    """
    return _data_files(folder.glob("*")) or _data_files(_visible_files(folder))


def _visible_files(folder: Path) -> Iterator[Path]:
    """Yields everything below a folder, except hidden paths and those such as __MACOSX."""
    for path in folder.rglob("*"):
        if not any(part.startswith((".", "__")) for part in path.relative_to(folder).parts):
            yield path


def is_data_file(name: str) -> bool:
    """Returns whether a file name has a supported extension, and is not hidden or metadata."""
    is_known = name.lower().removesuffix(".gz").endswith((*SUFFIXES, ".tgz"))
    return is_known and not name.startswith((".", "~$")) and not _NOT_RECORDS.fullmatch(name)


def _data_files(paths: Iterable[Path]) -> list[Path]:
    """Returns the data files among `paths`, sorted, without the metadata of tar shards."""
    files = sorted(path for path in paths if is_data_file(path.name) and path.is_file())
    beside_shards = {
        shard.with_name(name)
        for shard in files
        if shard.suffix == ".tar"
        for name in (f"{shard.stem}_stats.json", *_SHARD_LISTS)
    }
    # img2dataset repeats a shard's captions, without the images, in a Parquet file.
    beside_shards |= {
        path.with_name(path.name.replace("_stats.json", ".parquet"))
        for path in beside_shards.intersection(files)
    }
    return [path for path in files if path not in beside_shards]
