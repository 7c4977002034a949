"""Reads WebDataset tars, in which the members of a sample share a name up to the extension."""

import json
import posixpath
import re
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from nemo_vlm.config.run import DataConfig, DataLimits
from nemo_vlm.data.conversation import SampleError
from nemo_vlm.data.formats.values import parse_json
from nemo_vlm.data.media.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from nemo_vlm.data.readers import text
from nemo_vlm.data.readers.base import (
    ByteFile,
    DataFileError,
    FileFormat,
    FileReader,
    RawRecord,
    RecordOffsets,
    Spool,
    check_size,
)

MemberSpans = dict[str, tuple[int, int]]  # each member's start and size, by name
Member = tuple[str, tuple[int, int]]  # a name, which may repeat, with its start and size

_MEDIA_SUFFIXES = IMAGE_SUFFIXES + VIDEO_SUFFIXES
_TEXT_SUFFIXES = (".json", ".txt")
_PICKLE_SUFFIXES = (".jpgs", ".pngs", ".videos", ".pkl", ".pickle", ".pyd", ".pt", ".pth")


class Tar(FileReader):
    """Reads a WebDataset tar.

    A sample's members may be anywhere in the archive. So `locate` writes a listing with one JSON
    line of member offsets for each sample, and a span is a line of that listing.
    """

    def __init__(self, file_format: FileFormat, limits: DataLimits) -> None:
        super().__init__(file_format, limits)
        self.archive, self.samples = map(ByteFile, file_format.paths)

    @staticmethod
    def locate(path: Path, data: DataConfig, spool: Spool) -> RecordOffsets:
        samples, notes = _group_samples(_list_members(path))
        lines = [json.dumps(sample).encode() + b"\n" for sample in samples]
        listing = spool(".samples", lambda out: out.writelines(lines))
        return RecordOffsets(
            FileFormat("tar", [str(path), str(listing)]), text.line_spans(listing), notes
        )

    def read(self, start: int, size: int) -> RawRecord:
        spans: MemberSpans = json.loads(self.samples.read(start, size))
        pickles = [name for name in spans if name.lower().endswith(_PICKLE_SUFFIXES)]
        if pickles and not any(name.lower().endswith(_MEDIA_SUFFIXES) for name in spans):
            raise SampleError(
                f"{pickles[0]} is a pickle, which is never loaded as it can run code; "
                "store each image as a separate member"
            )
        wanted = [n for n in spans if n.lower().endswith(_MEDIA_SUFFIXES + _TEXT_SUFFIXES)]
        others = [name for name in wanted if not name.lower().endswith(".pdf")]
        if any(name.lower().endswith(_MEDIA_SUFFIXES) for name in others):
            wanted = others  # some datasets store a PDF beside the images of its pages
        wanted.sort(key=_natural_sort_key)
        check_size(sum(spans[name][1] for name in wanted), self.limits)
        contents = {name: self.archive.read(*spans[name]) for name in wanted}
        checksum = 0
        for member in contents.values():
            checksum = zlib.crc32(member, checksum)

        texts = {name.lower().rpartition(".")[2]: member for name, member in contents.items()}
        if "json" not in texts and "txt" not in texts:
            raise SampleError(f"{next(iter(spans))} has no .json or .txt member beside it")
        record = parse_json(text.decode(texts.get("json", b"{}")), self.limits.nesting)
        if "txt" in texts and isinstance(record, dict):
            text_caption = texts["txt"].decode("utf-8-sig", "replace").strip()
            if not record.get("caption"):
                record["caption"] = text.decode(texts["txt"]).rstrip("\r\n")
            elif text_caption.split() != str(record["caption"]).split():
                record.setdefault("txt", text_caption)  # so that it is reported as unread
        if isinstance(record, dict):  # add each unused member, so that it is reported as unread
            for name in spans:
                if name not in contents:
                    record.setdefault(name.rpartition(".")[2], name)
        media = {
            name: member
            for name, member in contents.items()
            if name.lower().endswith(_MEDIA_SUFFIXES)
        }
        return RawRecord(record, checksum, media)


def _natural_sort_key(name: str) -> str:
    """Returns a sort key that puts `key.2.jpg` before `key.10.jpg`."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def _list_members(path: Path) -> list[Member]:
    """Lists the archive's files in order, with links resolved and hidden files left out."""
    # Each name with its start and size, or with a symbolic link's target.
    members: list[tuple[str, tuple[int, int] | str]] = []
    spans: MemberSpans = {}
    try:
        with tarfile.open(path, "r:") as archive:
            for member in archive:
                name = PurePosixPath(member.name)
                if name.name.startswith(".") or "__MACOSX" in name.parts:
                    continue
                if member.isfile() and member.size >= 0:
                    spans[str(name)] = (member.offset_data, member.size)
                elif member.islnk() and (target := str(PurePosixPath(member.linkname))) in spans:
                    spans[str(name)] = spans[target]
                else:
                    if member.issym():
                        target = posixpath.normpath(name.parent / member.linkname)
                        members.append((str(name), target))
                    continue
                members.append((str(name), spans[str(name)]))
            # tarfile mistakes a damaged header for the end of the archive.
            if ByteFile(path).read(archive.offset, tarfile.BLOCKSIZE).strip(b"\0"):
                raise tarfile.ReadError(f"no member header at byte {archive.offset}")
    except (tarfile.TarError, ValueError) as error:
        raise DataFileError(f"it is damaged or cut short: {error}") from None
    # A link that leads out of the archive is an empty file, and so a bad sample.
    return [
        (name, spans.get(target, (0, 0)) if isinstance(target, str) else target)
        for name, target in members
    ]


def _group_samples(members: list[Member]) -> tuple[list[MemberSpans], list[str]]:
    """Groups the members into samples by key, and returns the samples with notes for the user.

    A key ends at the first dot, unless a longer key has a record, such as `a.v2.json`.
    """
    keys = {name.rpartition(".")[0] for name, _ in members if name.lower().endswith(_TEXT_SUFFIXES)}
    by_key: dict[str, list[Member]] = {}
    for name, span in members:
        key = name
        while key not in keys and "." in key.rpartition("/")[2]:
            key = key.rpartition(".")[0]
        by_key.setdefault(key, []).append((name, span))
    samples, repeated, orphans = [], [], []
    for key, group in by_key.items():
        if not any(
            name.lower().endswith(_MEDIA_SUFFIXES + _PICKLE_SUFFIXES + _TEXT_SUFFIXES)
            for name, _ in group
        ):
            orphans += [name for name, _ in group]
        elif len(dict(group)) == len(group):
            samples.append(dict(group))
        else:
            samples += _split_repeated_key(group)
            repeated.append(key)
    notes = []
    if repeated:
        notes.append(
            f"repeats {len(repeated):,} key(s), such as {repeated[0]!r}. Each time is a sample"
        )
    if orphans:
        notes.append(f"has {len(orphans):,} member(s) of no sample, such as {orphans[0]!r}")
    return samples, notes


def _split_repeated_key(members: list[Member]) -> Iterator[MemberSpans]:
    """Yields the separate samples that share one key, as happens in concatenated shards."""
    sample: MemberSpans = {}
    for name, span in members:
        # If media precede their record, the next media file starts a sample, whatever its name.
        is_media = [other.lower().endswith(_MEDIA_SUFFIXES) for other in (*sample, name)]
        if name in sample or (
            is_media[0] and is_media[-1] and any(n.lower().endswith(_TEXT_SUFFIXES) for n in sample)
        ):
            yield sample
            sample = {}
        sample[name] = span
    yield sample
