"""Reads a record in any built-in format into a `Conversation`."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import starmap, takewhile
from posixpath import normpath
from typing import Any

from nemo_vlm.config.run import DataConfig, PairsConfig
from nemo_vlm.data.conversation import Conversation, Image, Pages, SampleError, Turn, Video
from nemo_vlm.data.encoding import boxes
from nemo_vlm.data.formats import feedback, flat, pairs, validation
from nemo_vlm.data.formats.key_tracker import KeyTracker
from nemo_vlm.data.formats.messages import TURN_KEYS, Message, merge_split_answers, read_tools
from nemo_vlm.data.formats.record_media import (
    MediaOpener,
    TarMembers,
    column_sources,
    is_frame,
    parts_with_source,
    pop_file_column,
    resolve_tar_members,
)
from nemo_vlm.data.formats.registry import format_of
from nemo_vlm.data.formats.solutions import ground_truth_list, pop_solution
from nemo_vlm.data.formats.turns import assemble_turns, read_inline_images
from nemo_vlm.data.formats.values import (
    RecordFields,
    as_text,
    get_path,
    is_empty,
    normalize_key,
    parse_if_json,
)
from nemo_vlm.data.formats.writer import CONFIDENCE, CUT_OFF, FIELD_CONFIDENCE, SOURCE_LINE
from nemo_vlm.data.media.files import MediaFiles
from nemo_vlm.data.media.pages import split_fragment


class RecordReader:
    """Reads the records of one data file, whose relative media paths start at the folder `root`.

    Each step pops the keys that it reads from a copy of the record. The keys that are left at the
    end are reported to the user as unread.
    """

    def __init__(self, data: DataConfig, files: MediaFiles, root: str) -> None:
        self.data = data
        self._media = MediaOpener(files, root)
        self._max_nesting = data.limits.nesting
        self._ignored = frozenset(map(normalize_key, data.ignore))
        columns = flat.configured_columns(data.columns)
        self._dotted_columns = [normalize_key(name) for name in columns if "." in name]
        self._question_keys = (normalize_key(data.columns.question or ""), *flat.QUESTION_KEYS)
        media_columns = (*(data.columns.image or ()), *(data.columns.video or ()))
        self._media_keys = {*flat.IMAGE_KEYS, *flat.VIDEO_KEYS, *map(normalize_key, media_columns)}
        self._pair_reader = None
        if data.holds == "feedback":
            self._pair_reader = RecordReader(PairsConfig(**vars(data)), files, root)

    def read(self, raw: Any, members: TarMembers | None = None) -> Conversation:
        """Returns the record's conversation, or raises `SampleError`.

        Args:
            raw: The record as it was stored, which should be a dict. It is not changed.
            members: The media files that a tar stores with the record.

        Returns:
            The conversation. For a preference pair it is the chosen side, with `rejected` set.
        """
        if self._pair_reader and feedback.is_pair(raw):
            return feedback.unpair(self._pair_reader.read(raw, members))
        chosen = self._read(raw, members, is_chosen=True)
        if self.data.holds != "pairs":
            return chosen
        records = [raw] if self.data.has_first_rules else pairs.split_by_rejected(raw, chosen)
        rejected, *others = (self._read(record, members, is_chosen=False) for record in records)
        if any(_first_prompt(chosen) != _first_prompt(side) for side in (rejected, *others)):
            raise SampleError("the prompt must be the same on the chosen and the rejected side")
        unread = rejected.unread | chosen.unread
        return replace(chosen, rejected=rejected, also_rejected=tuple(others), unread=unread)

    def _read(self, raw: Any, members: TarMembers | None, is_chosen: bool) -> Conversation:
        """Reads one conversation. `is_chosen` selects the side of a preference pair."""
        data, record_kind = self.data, self.data.holds
        tracker = KeyTracker(self._ignored, self._max_nesting)
        record = tracker.open(raw, "", "a record")
        fields = {normalize_key(key): value for key, value in raw.items()}
        names = dict.fromkeys(fields)  # unlike `record`, this includes the keys that are null
        for key in self._ignored:
            names.pop(key, None)
        self._add_dotted_columns(record, names)
        record_id = record.get("id")
        # A column may be both a file's name and the answer, so media columns are popped later.
        image_keys, images = column_sources(record, data.columns.image, flat.IMAGE_KEYS, tracker)
        video_keys, videos = column_sources(record, data.columns.video, flat.VIDEO_KEYS, tracker)

        # Read the text: one side of a pair, the turns, and the ground truth.
        side = None
        if record_kind == "pairs":
            side = pairs.pop_side(record, is_chosen, tracker)
        elif flat.reads_chosen(data):
            side = pairs.pop_chosen(record, tracker)
        has_text_prompt = not any(isinstance(record.get(key), list) for key in self._question_keys)
        record_format = format_of(record, names, data)
        is_flat = record_format.is_flat
        if is_flat and ("input" in image_keys or "input" in video_keys):
            del record["input"]  # or it would be appended to the question, as Alpaca's is
        messages = record_format.parse(record, names, data, tracker)
        tools = () if is_flat else read_tools(record.pop("tools", None), self._max_nesting)
        if is_flat and flat.reads_chosen(data) and not (side and side[0].role != "assistant"):
            flat.require_question(names, data)
        references = self._pop_references(record, names, tracker)
        if not data.has_first_rules and CUT_OFF not in self._ignored:
            validation.check_not_cut_off(record.pop(CUT_OFF, None), record_kind)
        generated_keys = () if is_flat else (CONFIDENCE, FIELD_CONFIDENCE)
        for key in ("id", SOURCE_LINE, *generated_keys, *image_keys, *video_keys):
            record.pop(key, None)
        for key in (*TURN_KEYS, *image_keys, *video_keys):  # their values may be large
            fields.pop(key, None)
        label = feedback.pop_label(record, tracker) if record_kind == "feedback" else None
        if record_kind == "pairs" or side:
            messages = pairs.with_side(messages, side, tracker)
        messages = merge_split_answers(messages)
        solution = self._pop_solution(record, names, messages, tracker)
        if record_kind == "prompts" and (not messages or messages[-1].role != "assistant"):
            messages.append(Message("assistant", []))  # a placeholder for the generated answer
        if record_kind == "feedback" and messages and messages[-1].role != "assistant":
            raise SampleError("the last turn must be the assistant's answer that the label is for")
        if record_kind != "conversations":
            for message in messages:
                message.supervised = data.holds_preferences and message is messages[-1]

        # Find the media, and put them into the turns.
        read_inline_images(messages)
        if self._media_keys.isdisjoint(names) and not (members or parts_with_source(messages)):
            images, videos = pop_file_column(record, is_flat, names, tracker)
        validation.check_no_audio(record, self._ignored)
        validation.check_kto_label(record, record_kind != "prompts" and not data.has_first_rules)
        if record_kind != "prompts":
            validation.check_has_answers(messages)
        if len(videos) > 1 and all(map(is_frame, videos)):
            videos = [videos]
        if members:
            images, videos = resolve_tar_members(members, images, videos, messages, tracker)
        record_media: dict[str, Sequence[Pages | Video]] = {
            "image": self._media.open_images(images, record),
            "video": self._media.open_videos(videos, record),
        }
        open_part = partial(self._media.open_part, record.copy(), record)
        sources = [*images, *videos, *(part.source for part in parts_with_source(messages))]
        turns, solution_turn = assemble_turns(
            messages, record_media, open_part, record, data, tracker, solution
        )

        units = record.pop("box_units") if record.get("box_units") == "model" else data.box_units
        if record_id is not None and not isinstance(record_id, int):
            record_id = record_id.hex() if isinstance(record_id, bytes) else as_text(record_id)
        conversation = Conversation(
            turns,
            record_id,
            tools,
            tracker.unread(),
            fields,
            references=references,
            solution=solution_turn,
            record=raw,
            image_keys=tuple(image_keys),
            warnings=tuple(tracker.warnings),
            has_text_prompt=is_flat and has_text_prompt and not side,
            split_key=_split_key(sources, turns),
        )
        conversation = _with_box_units(conversation, units)
        return conversation if label is None else feedback.with_label(conversation, label)

    def _add_dotted_columns(self, record: RecordFields, names: dict[str, None]) -> None:
        """Copies the value at each dotted path in `data.columns` to a top-level key."""
        roots = {p: p.partition(".")[0] for p in self._dotted_columns if p not in names}
        paths, absent = [path for path in roots if roots[path] in names], object()
        values = {path: get_path(record, path, self._max_nesting, absent) for path in paths}
        for path in paths:
            if values[path] is absent and roots[path] in record:
                parse_if_json(record[roots[path]], self._max_nesting)  # raises for broken JSON
                raise SampleError(f"data.columns names {path!r}, which is not there")
        for path, value in values.items():
            names[path] = None
            if value is not None and value is not absent:
                record[path] = value
            if roots[path] not in TURN_KEYS:
                record.pop(roots[path], None)

    def _pop_references(
        self, record: RecordFields, names: Collection[str], tracker: KeyTracker
    ) -> tuple[str, ...]:
        """Pops the list of answers that all count as correct, if the record has one."""
        key = flat.references_key(names, self.data)
        if key not in names and key != flat.REFERENCES:
            raise SampleError(
                f"data.columns names {self.data.columns.answers!r}, which is not there"
            )
        if key not in record and (truths := ground_truth_list(record, self._max_nesting)):
            record[key] = truths
        if references := tuple(flat.parse_references(record.get(key), tracker)):
            del record[key]
        return references

    def _pop_solution(
        self,
        record: RecordFields,
        names: Collection[str],
        messages: list[Message],
        tracker: KeyTracker,
    ) -> str | None:
        """Pops and returns the ground truth, if the record stores one apart from its last answer.

        If the record has no answer, the ground truth becomes the last of `messages` instead.
        """
        answer_keys = map(normalize_key, self.data.columns.answer or ())
        if any(key in names for key in answer_keys) or self.data.holds_preferences or not messages:
            return None
        answer = messages[-1] if messages[-1].role == "assistant" else None
        solution = pop_solution(record, answer, tracker)
        is_unanswered = not answer or (
            all(map(is_empty, answer.content))
            and not answer.tool_calls
            and all(key not in names for key in (*flat.ANSWER_KEYS, *TURN_KEYS))
        )
        if self.data.has_first_rules and self.data.holds == "conversations":
            return solution if answer else None  # data rules version 1 never trains on a solution
        if solution and is_unanswered:
            if answer:
                messages.pop()
            messages.append(Message("assistant", [solution], True))
            return None
        return solution


def _split_key(sources: list, turns: Sequence[Turn]) -> bytes:
    """Returns the bytes whose hash assigns the record to the training or the validation split.

    They are the first image or video as the record refers to it, or else the first question. So
    moving the data to another folder does not change the split.
    """
    first: Any = sources or [
        part for t in turns if t.role == "user" for part in t.parts if isinstance(part, str)
    ]
    while isinstance(first, list):
        first = first[0] if first else ""
    first = (first.get("bytes") or "") if isinstance(first, dict) else first
    if isinstance(first, bytes):
        return first
    if sources:  # all pages of a document fall on one side
        first, _ = split_fragment(str(first))
    return normpath(str(first).strip().replace("\\", "/")).encode(errors="replace")


def _with_box_units(conversation: Conversation, units: str | None) -> Conversation:
    """Parses the boxes written in the text, in `units`, so that they are rescaled for the model."""
    if units == "model":
        return replace(conversation, has_box_units=True)
    images = [media for media in conversation.media if isinstance(media, Image)]
    if not (units and images):
        return conversation
    indexes = boxes.turns_with_boxes(conversation)  # -1 stands for the ground truth
    boxed = set(filter(boxes.typed_boxes, conversation.references)) if -1 in indexes else set()
    if len(boxed) > 1:
        raise SampleError(
            "only one of several answers with boxes can be rescaled; keep one of them"
        )

    def convert_turn_boxes(index: int, turn: Turn) -> Turn:
        return boxes.with_units(turn, images, units) if index in indexes else turn

    return replace(
        conversation,
        turns=tuple(starmap(convert_turn_boxes, enumerate(conversation.turns))),
        solution=conversation.solution and convert_turn_boxes(-1, conversation.solution),
        references=tuple(text for text in conversation.references if text not in boxed),
    )


def _first_prompt(conversation: Conversation) -> list[Turn]:
    """Returns the turns before the first answer."""
    return list(takewhile(lambda turn: turn.role != "assistant", conversation.turns))
