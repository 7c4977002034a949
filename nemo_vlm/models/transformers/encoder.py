"""Encodes conversations with a checkpoint's own processor.

A processor may treat an image differently when others come with it, so all of a sample's images
and videos form one vision input. Its rows run from the first token that the processor put in for
them to the last, and include any text between.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_vlm.config.errors import require
from nemo_vlm.config.files import packaged_settings
from nemo_vlm.config.run import RunConfig
from nemo_vlm.data.batching.pack import Ints, MediaInputs, Pack
from nemo_vlm.data.batching.pixels import MediaToDecode, ReadMedia, decoded_mask
from nemo_vlm.data.conversation import Image, Media, MediaOverrides, SampleError, Video
from nemo_vlm.data.encoding.encoder import ImageMeasure, SampleEncoder, Tokenized
from nemo_vlm.data.encoding.sample import Sample, VisionInput
from nemo_vlm.data.encoding.tokenizer import ESCAPE, SUPERVISION, Tokenizer
from nemo_vlm.models.media.placement import MediaPlacement, VisionTransform
from nemo_vlm.models.media.rules import MediaRules
from nemo_vlm.models.transformers.inputs import digest_of
from nemo_vlm.models.transformers.processor import Processed, Processor
from nemo_vlm.models.transformers.prompting import Prompting
from nemo_vlm.models.transformers.spec import position_limit

_EDGE = 2  # this many tokens beside a placeholder may merge with the text that replaces it
_SIZE_STEP = 1.1  # the index measures an image as if its sides were the next powers of this
_PATCHES_PER_TILE = 1024  # assumed, to estimate the cost of the encoder's attention


@dataclass(frozen=True, kw_only=True)
class ProcessorCall(VisionTransform):
    """Says how to make a sample's media into the model's inputs.

    Attributes:
        text: What the processor is called with.
        length: How many tokens it must then return.
        per_token: Its outputs with a value for each token: the value before the vision input's
            rows, those in them, and the value after.
    """

    text: str = field(compare=False)
    length: int = field(compare=False)
    per_token: dict[str, np.ndarray] = field(compare=False)


@dataclass(frozen=True)
class _Expanded(Tokenized):
    """A conversation's tokens after the processor has expanded the placeholders."""

    start: int = 0  # the first row of its one vision input

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def calls(self) -> list[VisionTransform]:
        """Its one vision input, or none."""
        return [placement.transforms[0] for placement in self.placements]


@dataclass(frozen=True)
class DecodedInputs:
    """The model's inputs for each of a pack's vision inputs, as a worker returns them."""

    inputs: list[tuple[ProcessorCall, dict[str, Any], bytes]]
    causes: dict[int, str]  # why a sample's media failed, by its index in `Pack.samples`

    def attach(self, pack: Pack) -> Pack:
        """Returns the pack with its `media` and its `decoded` mask."""
        rows, media = np.flatnonzero(pack.visual_sources >= 0), []
        for call, arrays, digest in self.inputs:
            start, rows = int(rows[0]), rows[call.tokens :]
            media.append(
                MediaInputs(range(start, start + call.tokens), arrays, call.per_token, digest)
            )
        return replace(pack, media=tuple(media), decoded=decoded_mask(pack, self.causes))

    fill = attach


class ProcessorEncoder(SampleEncoder):
    """A `SampleEncoder` that leaves the sizes and tokens of media to the checkpoint's processor."""

    bytes_per_value = 4

    def _open_tokenizer(self, config: RunConfig) -> tuple[MediaRules, Tokenizer]:
        self._processor = Processor(config.model, config.data)
        self._prompting = Prompting(self._processor, config.model, config.data)
        require(
            not self._processor.samples_frames
            or config.data.fps == packaged_settings("config")["data"]["fps"],
            "data.fps does nothing while this model's processor chooses the frames. Set "
            "model.video_processor.fps instead, or add data.video_sampling=fill.",
        )
        limit = position_limit(self._processor.config.get_text_config().to_dict())
        require(
            config.data.seq_length <= (limit or math.inf),
            f"This model has positions for {limit} tokens. Set data.seq_length={limit} or less.",
        )
        return self._prompting.rules, self._prompting.tokenizer

    @cached_property
    def identity(self) -> str:
        inner = (
            getattr(self._processor.hf, f"{kind}_processor", None) for kind in ("image", "video")
        )
        settings = [
            {k: v for k, v in vars(each).items() if not callable(v)} for each in inner if each
        ]
        description = super().identity + repr((type(self._processor.hf), settings))
        return hashlib.sha256(description.encode()).hexdigest()

    @property
    def placeholder_ids(self) -> set[int]:
        return self._prompting.placeholder_ids | super().placeholder_ids

    @property
    def _learns_one_answer(self) -> bool:
        """Whether the prompt gets a treatment of its own, which only its last turn can end."""
        return self._prompting.is_plain or self._processor.config.is_encoder_decoder

    @property
    def rewrites_earlier_turns(self) -> bool:
        return self._learns_one_answer or super().rewrites_earlier_turns

    def decode_media(
        self, sources: list[MediaToDecode], rows: range, read_media: ReadMedia, hashes: bool
    ) -> Any:
        """Runs the processor on each vision input. One that fails gets blank media, and a cause."""
        inputs, causes = [], dict[int, str]()
        for source in sources:
            call: Any = source.transforms[0]
            try:
                processed = self._processor(call.text, call.members)
                if len(processed.ids) != call.length:
                    raise SampleError("the processor's number of tokens depends on the pixels")
            except SampleError as error:
                causes = dict.fromkeys(source.samples, str(error)) | causes
                processed = self._processor(call.text, call.members, blank=True)
            inputs.append((call, processed.media, digest_of(processed.media)))
        return DecodedInputs(inputs, causes)

    def _measure_image(
        self, width: int, height: int, overrides: MediaOverrides | None
    ) -> ImageMeasure:
        """Estimates an image's tokens from a slightly larger one, as processing takes a while."""
        _check_overrides(overrides)
        rounded = [round(_SIZE_STEP ** math.ceil(math.log(n, _SIZE_STEP))) for n in (width, height)]
        measure = self._measure_size(*rounded)
        (transform,) = measure.placement.transforms
        placement = replace(measure.placement, transforms=(replace(transform, sizes=((0, 0),)),))
        return measure._replace(placement=placement)

    @cached_property
    def _measure_size(self) -> Any:
        def measure(width: int, height: int) -> ImageMeasure:
            slot = self.rules.opening + self.rules.image_token + self.rules.closing
            tokens = self._tokenize(slot, [Image(b"", width, height)], truncate=False)
            (placement,) = tokens.placements
            return ImageMeasure(placement, len(tokens), self._encoding_cost(placement.transforms))

        return cache(measure)

    def _tokenize(
        self, text: str, media: list[Media], truncate: bool, reserved: int = 0
    ) -> Tokenized:
        """Tokenizes rendered text. Videos lose frames until the sample fits `data.seq_length`."""
        slots = self._slots.findall(text)
        pieces = self._shortener.texts(self._split_at_media(text, media), truncate)
        text = "".join(piece + slot for piece, slot in zip(pieces, [*slots, ""], strict=True))
        frames = self._data.max_frames
        while True:
            members = [self._member(item, place, frames) for place, item in enumerate(media)]
            tokens = self._expand(text, members)
            frames = max((len(member.transform.frames) for member in members), default=0)
            room = self._data.seq_length - reserved
            if len(tokens) <= room or frames <= 2:
                break
            frames = max(min(frames * room // len(tokens), frames - 1), 2)
        media_end = tokens.start + sum(call.tokens for call in tokens.calls)
        if truncate and len(media) > 1 and media_end > room:
            # They are one vision input, which truncation could only drop as a whole.
            return self._tokenize(text[: text.rindex(slots[-1])], media[:-1], truncate, reserved)
        return tokens

    def tool_results(self, results: Sequence[tuple[str, tuple[str | Image, ...]]]) -> Sample:
        media: list[Media] = [p for _, parts in results for p in parts if isinstance(p, Image)]
        text = self._chat.results_text(results)
        self._split_at_media(text, media)  # raises if the template has dropped one
        members = [self._member(image, place, 0) for place, image in enumerate(media)]
        return self._build_sample(self._expand(text, members, continues=True), media)

    def _member(self, media: Media, place: int, max_frames: int) -> VisionInput:
        """Describes one image or video as the processor gets it: at its full size."""
        _check_overrides(media.settings)
        frames: tuple[int, ...] = ()
        if isinstance(media, Video):
            if not self._processor.takes_video:
                raise SampleError("this model takes no video")
            frames = self._processor.choose_frames(media, max_frames)
        size = media.width, media.height
        return VisionInput(media, place, VisionTransform((1, 1, 1), 0, (size,), frames=frames))

    def _expand(self, text: str, members: list[VisionInput], continues: bool = False) -> _Expanded:
        """Has the processor expand the placeholders, and finds the answers in its tokens.

        `continues` says that the text follows earlier tokens, so that it gets no BOS token.
        """
        if continues and not members:
            return _Expanded(*self.tokenizer.encode(text), [])
        prompt, answer = self._prompting.split(text)
        readable = prompt.replace(SUPERVISION, "").replace(ESCAPE, " ")
        processed = self._processor(readable, members, blank=True)
        own = self.tokenizer.encode(readable)[0]
        ids, supervised, origins = self._restore_text(prompt, processed.ids, own)
        if continues and ids[0] == self._processor.hf.tokenizer.bos_token_id:
            ids, supervised, origins = ids[1:], supervised[1:], origins[1:]
        placements, start = [], 0
        if members:
            start, stop = self._media_rows(own, processed.ids)
            for values in processed.per_token.values():  # these must be constant outside the rows
                changes = np.flatnonzero(
                    np.diff(values.reshape(len(values), -1), axis=0).any(axis=1)
                )
                start, stop = min([start, *(changes + 1)]), max([stop, *(changes + 1)])
            start, stop = origins.searchsorted([start, stop]).tolist()
            call = self._call(readable, members, processed, origins[start:stop])
            placements.append(MediaPlacement("", (), (call,)))
        answer_ids, in_answer = self.tokenizer.encode(answer)
        return _Expanded(np.r_[ids, answer_ids], np.r_[supervised, in_answer], placements, start)

    def _restore_text(
        self, text: str, ids: Ints, own: Ints
    ) -> tuple[Ints, NDArray[np.bool_], Ints]:
        """Marks the answers in the processor's tokens, and puts back what was hidden from it.

        The processor cannot tell a control token that a user typed from the template's, so it got
        a space inside each.

        Args:
            text: The rendered text, with its markers.
            ids: The processor's tokens.
            own: The tokens of what the processor was given, with the placeholders unexpanded.

        Returns:
            The tokens, the mask of the supervised ones, and the row in `ids` that each came from.
        """
        exact, mask = self.tokenizer.encode(text)
        tokens, supervised, origins = ids.tolist(), [False] * len(ids), list(range(len(ids)))
        stop = len(ids)
        pieces = zip(self._between_media(own), self._between_media(exact), strict=True)
        for given, wanted in reversed(list(pieces)):
            old, new, labels = own[given], exact[wanted], mask[wanted]
            head = _unchanged_edge(old, new, labels)
            tail = _unchanged_edge(old[head:][::-1], new[head:][::-1], labels[head:][::-1])
            old, new, labels = (part[head : len(part) - tail] for part in (old, new, labels))
            start = _find_last(old, ids[:stop])
            if start is None and (labels.any() or not np.array_equal(old, new)):
                raise SampleError("the model's processor rewrites the text")
            if start is not None:
                rows, stop = slice(start, start + len(old)), start
                tokens[rows], supervised[rows] = new.tolist(), labels.tolist()
                origins[rows] = np.minimum(start + np.arange(len(new)), rows.stop - 1).tolist()
        return np.array(tokens), np.array(supervised), np.array(origins)

    def _between_media(self, ids: Ints) -> list[slice]:
        """Returns the rows before the first placeholder, between each two, and after the last."""
        slots = np.flatnonzero(np.isin(ids, list(super().placeholder_ids)))
        return list(map(slice, [0, *(slots + 1)], [*slots, len(ids)]))

    def _media_rows(self, own: Ints, ids: Ints) -> tuple[int, int]:
        """Returns the start and stop of the rows in `ids` that the processor wrote for media."""
        first, *_, last = self._between_media(own) * 2
        if first == last:  # the processor decides where they go
            return 0, len(ids)
        start, after = _common_start(own[first], ids), _common_start(own[last][::-1], ids[::-1])
        # A model may find its media by the delimiters that the template writes around them.
        opening, closing = map(self._cached_count, (self.rules.opening, self.rules.closing))
        return max(start - opening, 0), len(ids) - max(after - closing, 0)

    def _call(
        self, text: str, members: list[VisionInput], processed: Processed, rows: Ints
    ) -> ProcessorCall:
        """Describes the vision input that takes these rows of the processor's output."""
        pixels = max(getattr(array, "size", 0) for array in [0, *processed.media.values()])
        patches = max(pixels // self._model.vision.patch_values, 1)
        tiles = -(-patches // _PATCHES_PER_TILE)
        around = np.r_[max(rows[0] - 1, 0), rows, len(processed.ids) - 1]
        per_token = {name: values[around] for name, values in processed.per_token.items()}
        if self._processor.marks_answers:
            per_token["token_type_ids"][-1] = 1
        return ProcessorCall(
            grid=(tiles, 1, patches // tiles),
            tokens=len(rows),
            sizes=(),
            members=tuple(members),
            text=text,
            length=len(processed.ids),
            per_token=per_token,
        )

    def _build_sample(self, tokens: Any, media: list[Media]) -> Sample:
        calls = tokens.calls
        label_rows = tokens.supervised[1:].nonzero()[0]
        if self._learns_one_answer and (np.diff(label_rows) > 1).any():
            raise SampleError("this model learns one answer a sample; set data.split_turns=auto")
        return Sample(
            tokens=tokens.ids,
            positions=np.tile(np.arange(len(tokens)), (3, 1)),  # the model computes the real ones
            vision_inputs=tuple(VisionInput(media[0], 0, call) for call in calls),
            vision_rows=tuple(tokens.start + np.arange(call.tokens) for call in calls),
            label_rows=label_rows,
            targets=tokens.ids[label_rows + 1],
        )


def _check_overrides(overrides: MediaOverrides | None) -> None:
    if overrides and (overrides.min_pixels or overrides.max_pixels):
        raise SampleError(
            "this model does not support a part's min_pixels or max_pixels; remove that key, "
            "or put it in data.ignore, as in messages.content.max_pixels"
        )


def _common_start(one: np.ndarray, other: np.ndarray) -> int:
    """Returns how many tokens two sequences begin with in common."""
    length = min(len(one), len(other))
    differences = np.flatnonzero(np.not_equal(one[:length], other[:length]))
    return int(differences[0]) if len(differences) else length


def _unchanged_edge(old: Ints, new: Ints, labels: NDArray[np.bool_]) -> int:
    """Returns how many first tokens, up to `_EDGE`, are equal in both and not supervised."""
    return min(_common_start(old, new), _common_start(labels[:_EDGE], np.zeros(_EDGE, np.int64)))


def _find_last(part: Ints, ids: Ints) -> int | None:
    """Returns where `part` last begins in `ids`, or None if it is empty or not there."""
    start = "".join(map(chr, ids.tolist())).rfind("".join(map(chr, part.tolist())))
    return start if len(part) and start >= 0 else None
