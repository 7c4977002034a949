"""Writes the `out` file of nemo-vlm-generate, in a training data format, and resumes writing it.

A hidden file beside it, `.NAME.settings`, holds the generation settings on its first line. While
rows are being appended it also holds a copy of them, so that after a crash a half-written line can
be told from one that the user broke while editing.
"""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.migrations import upgrade_generate_settings, with_version
from nemo_vlm.config.progress import progress
from nemo_vlm.data.conversation import BadSample, Conversation, SampleError, Turn
from nemo_vlm.data.dataset import Dataset
from nemo_vlm.data.encoding.boxes import typed_boxes
from nemo_vlm.data.formats.writer import CUT_OFF, SOURCE_LINE, as_record
from nemo_vlm.evaluation.answers import Answer
from nemo_vlm.evaluation.confidence import confidence_keys
from nemo_vlm.evaluation.final_answer import unfinished_reasoning
from nemo_vlm.run_folder.folder import try_lock
from nemo_vlm.run_folder.identity import differences
from nemo_vlm.run_folder.jsonl import (
    JsonLines,
    Row,
    SkippedSamples,
    as_line,
    atomic_text_file,
    reporting_write_errors,
)


def _settings_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.settings")


def is_answer_file(path: Path) -> bool:
    """Returns whether nemo-vlm-generate wrote the file at `path`."""
    return _is_nonempty(_settings_path(path))


def check_output_file(path: Path) -> None:
    """Raises a `UserError` unless `path` is a new JSON Lines file, or an earlier answer file."""
    require(not path.is_dir(), f"out={path} is a folder. Name a file, such as answers.jsonl.")
    require(
        path.suffix.lower() in (".jsonl", ".ndjson"),
        f"out={path} would hold JSON Lines. End its name with .jsonl.",
    )
    require(
        not _is_nonempty(path) or is_answer_file(path),
        f"{path} exists, and nemo-vlm-generate did not write it. Choose another out.",
    )


def _is_nonempty(path: Path) -> bool:
    return os.path.exists(path) and path.stat().st_size > 0  # noqa: PTH110 (never raises)


class AnswerFile:
    """Appends answers to a JSON Lines file on rank 0. Complete lines are never rewritten.

    Users may therefore correct or delete lines by hand, and then resume.

    Attributes:
        skipped: The file that lists the bad samples.
        rows: How many answers the file holds.
        cut_off: How many of those reached the token limit.
    """

    def __init__(self, path: Path, dataset: Dataset) -> None:
        self.path, self._dataset = path, dataset
        self.skipped = path.with_name(f"{path.name}.skipped")
        self.rows = self.cut_off = 0
        self._lines, self._has_several_files = JsonLines(path), len(dataset.files) > 1
        self._settings_file: IO[str] | None = None
        self._seen_ids: set[Any] = set()  # of the samples before `_next_sample`
        self._next_sample = 0

    def open(self, identity: dict[str, Any]) -> int:
        """Locks the file, and returns the index of the first sample after its last answer.

        Args:
            identity: The settings and fingerprints that determine the answers. If the file already
                holds answers, these must equal the stored ones.
        """
        with reporting_write_errors(self.path):
            self._settings_file = settings = _settings_path(self.path).open(
                "a+", encoding="utf-8", errors="backslashreplace"
            )
            require(
                try_lock(settings.fileno()),
                f"Another command is writing {self.path}. Wait for it, or choose another out.",
            )
            if _is_nonempty(self.path):
                settings.seek(0)
                self._check_same_settings(settings.readline(), json.loads(json.dumps(identity)))
                self._repair(pending_text=settings.read())
            else:
                settings.truncate(0)
                print(json.dumps(with_version(identity)), file=settings, flush=True)
                os.fsync(settings.fileno())
                self.skipped.unlink(missing_ok=True)
            settings.seek(0)
            self._settings_size = len(settings.readline())
            settings.truncate(self._settings_size)
        self._skipped_samples = SkippedSamples(
            self.path.parent, self._dataset.bad_samples, self.skipped.name
        )
        rows = map(self._count_row, self._lines.read())
        return self._find_resume_index([(row.get("id"), row.get(SOURCE_LINE)) for row in rows])

    def add(self, answers: Sequence[Answer], bad_samples: Iterable[BadSample]) -> None:
        """Appends `answers`, in dataset order, and lists the samples that could not be answered."""
        self._skipped_samples.add(bad_samples)
        rows = []
        for answer in answers:
            try:
                conversation = self._conversation(answer.index)
            except SampleError as error:  # its file changed after it was answered
                self._skipped_samples.add([self._dataset.bad_sample(answer.index, str(error))])
                continue
            turn = Turn("assistant", (answer.prediction,), supervised=True)
            if (reasoning := unfinished_reasoning(answer.prediction)) is not None:
                turn = replace(turn, parts=(), reasoning=reasoning)
            turns = (*conversation.turns[:-1], turn)
            record = as_record(replace(conversation, turns=turns), self.path.parent)
            if typed_boxes(answer.prediction):  # or data.box_units would rescale them again
                record["box_units"] = "model"
            record |= confidence_keys(answer)
            if self._is_duplicate_id(answer.index, conversation.id):
                record[SOURCE_LINE] = self._source_line(answer.index)
            rows.append(self._count_row(record | ({CUT_OFF: True} if answer.cut_off else {})))
        self._append(rows)

    def _append(self, rows: list[Row]) -> None:
        """Copies the rows to the settings file, appends them, and then removes the copy."""
        assert self._settings_file
        with reporting_write_errors(self.path):
            self._settings_file.writelines(map(as_line, rows))
            self._settings_file.flush()
            os.fsync(self._settings_file.fileno())
            self._lines.append(rows)
            self._lines.sync()
            self._settings_file.truncate(self._settings_size)

    def _is_duplicate_id(self, sample: int, sample_id: Any) -> bool:
        """Returns whether an earlier sample has this id, including samples that got no answer."""
        for skipped in range(self._next_sample, sample):
            with suppress(SampleError):
                self._seen_ids.add(self._conversation(skipped).id)
        is_duplicate, self._next_sample = sample_id in self._seen_ids, sample + 1
        self._seen_ids.add(sample_id)
        return is_duplicate

    def close(self) -> None:
        """Releases the lock."""
        if self._settings_file:
            self._settings_file.close()

    def _conversation(self, sample: int) -> Conversation:
        """Returns the sample's conversation. A record without an id gets its source line as one."""
        conversation = self._dataset[sample]
        return (
            replace(conversation, id=self._source_line(sample))
            if conversation.id is None
            else conversation
        )

    def _source_line(self, sample: int) -> int | str:
        """Returns the sample's line number, or `file:line` if the dataset has several files."""
        location = self._dataset.bad_sample(sample, "")
        return (
            f"{Path(location.file).name}:{location.line}"
            if self._has_several_files
            else location.line
        )

    def _count_row(self, row: Row) -> Row:
        self.rows += 1
        self.cut_off += bool(row.get(CUT_OFF))
        return row

    def _find_resume_index(self, written: list[tuple[Any, Any]]) -> int:
        """Returns the index of the sample after the last written answer.

        `written` holds each row's id and source line, if it has one. The rows are matched to the
        samples in order, and samples whose rows were deleted are skipped.
        """

        def matches(sample: int, row_id: Any, line: Any) -> bool:
            """Returns whether a stored row belongs to `sample`, and records the id as seen."""
            self._seen_ids.add(sample_id := self._conversation(sample).id)
            return sample_id == row_id and line in (None, self._source_line(sample))

        samples, index = iter(range(len(self._dataset))), -1
        with progress("Finding where it stopped", len(written), "answers") as advance:
            for row_id, line in written:
                index = next((sample for sample in samples if matches(sample, row_id, line)), -1)
                require(
                    index >= 0,
                    f"{self.path} has the id {row_id!r:.60} out of the data's order, so it cannot "
                    "be continued. Choose another out.",
                )
                advance(1)
        self._next_sample = index + 1
        return self._next_sample

    def _check_same_settings(self, stored_line: str, current: dict[str, Any]) -> None:
        file = _settings_path(self.path)
        try:
            stored = upgrade_generate_settings({**json.loads(stored_line)}, file)
            changes = differences(stored, current)
        except (ValueError, TypeError):
            changes = [f"{file} is damaged"]
        if changes:
            raise UserError(
                f"{self.path} holds answers that were generated with other settings:\n"
                + "".join(f"  {change}\n" for change in changes)
                + "Undo these changes to continue it, or choose another out."
            )

    def _repair(self, pending_text: str) -> None:
        """Rewrites the file as complete lines of JSON in UTF-8, if it is not in that form.

        An invalid line is dropped if it is the start of a line in `pending_text`, the rows that
        were being appended at a crash. Any other invalid line raises a `UserError`.
        """
        with self.path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        pending, is_clean = pending_text.encode().splitlines(), encoding == "utf-8"
        open_text = partial(self.path.open, encoding=encoding, errors="surrogateescape")
        with open_text() as lines:
            for number, line in enumerate(lines, start=1):
                is_clean &= line.endswith("\n")
                if line.strip() and not _is_json_object(line):
                    raw, is_clean = line.encode(errors="surrogateescape"), False
                    require(
                        any(full_line.startswith(raw) for full_line in pending),
                        f"{self.path}:{number} is not a JSON object in UTF-8. Correct that line or "
                        "delete it, and run the command again.",
                    )
        if not is_clean:
            with open_text() as lines, atomic_text_file(self.path.resolve()) as repaired:
                os.fchmod(repaired.fileno(), self.path.stat().st_mode)
                repaired.writelines(
                    line.rstrip("\n") + "\n" for line in filter(_is_json_object, lines)
                )


def _is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line.encode()), dict)  # a byte that is not UTF-8 raises
    except ValueError:
        return False
