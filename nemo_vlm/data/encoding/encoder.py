"""Encodes a conversation as a sample: tokens, positions, labels and vision inputs."""

import hashlib
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from nemo_vlm.config.run import AnsweringConfig, QuestionsConfig, RunConfig
from nemo_vlm.data.batching.pack import Ints, Pack, shard_rows
from nemo_vlm.data.batching.pixels import (
    DecodedPictures,
    MediaToDecode,
    ReadMedia,
    decode_pictures,
    list_media,
    read_pictures,
)
from nemo_vlm.data.conversation import (
    Conversation,
    Image,
    Media,
    MediaOverrides,
    SampleError,
    Turn,
    Video,
)
from nemo_vlm.data.encoding import boxes
from nemo_vlm.data.encoding.branches import Branch, merge_pair, with_branches
from nemo_vlm.data.encoding.chat import (
    DROPS_ALL_REASONING,
    DROPS_EARLIER_REASONING,
    DROPS_TOOLS,
    THINKING_IS_OFF,
    ChatRenderer,
    has_reasoning,
)
from nemo_vlm.data.encoding.media_overrides import rules_with_overrides, video_placement
from nemo_vlm.data.encoding.overlong import TextShortener
from nemo_vlm.data.encoding.positions import sample_positions
from nemo_vlm.data.encoding.sample import Sample, VisionInput
from nemo_vlm.data.encoding.tokenizer import Tokenizer, any_of, load_tokenizer
from nemo_vlm.data.encoding.tool_turns import check_template
from nemo_vlm.data.formats.values import is_empty, normalize_key
from nemo_vlm.data.notices import ReasoningSpan
from nemo_vlm.models.media.placement import MediaPlacement, VisionTransform
from nemo_vlm.models.media.rules import MediaRules
from nemo_vlm.models.registry import media_rules
from nemo_vlm.models.transformers.spec import processor_encoder
from nemo_vlm.planning.flops import FlopCounter
from nemo_vlm.tools.spec import ToolSpec

# Used to estimate the tokenizer's tokens per byte.
_ORDINARY_TEXT = "Is there a fracture in the left arm? No, but the picture shows some swelling."
_TYPED_BOX = "a box is typed into the text, and the model's coordinates are not the image's pixels"
_BOX_UNITS = (
    "set data.box_units=pixels to rescale it, "
    "or data.box_units=model if it is already in the model's coordinates"
)

_SETTINGS_THAT_AFFECT_MEASURE = (
    *("seq_length", "truncate", "split_turns", "box_units", "answer_index", "has_first_rules"),
    *("min_pixels", "max_pixels", "fps", "max_frames"),
    *("video_max_pixels", "video_max_tokens", "video_sampling"),
)


class Measure(NamedTuple):
    """The size and cost of a sample, which the index stores for load balancing and planning."""

    tokens: int
    patches: int
    cost: float  # forward FLOPs
    media_cost: float  # the part of `cost` that samples with the same first media can share


class ImageMeasure(NamedTuple):
    """The placement, length and cost of an image, which depend only on its size and settings."""

    placement: MediaPlacement
    tokens: int  # including the text that the model needs around the placeholders
    cost: int  # forward FLOPs of the vision encoder and the connector


@dataclass(frozen=True)
class Tokenized:
    """A tokenized conversation in which each run of visual tokens is still one placeholder.

    `len()` is the length after the placeholders are expanded.
    """

    ids: Ints
    supervised: NDArray[np.bool_]
    placements: list[MediaPlacement]

    def __len__(self) -> int:
        return len(self.ids) + sum(media.tokens - len(media.runs) for media in self.placements)


class SampleEncoder:
    """Encodes conversations as samples for one run's model and objective. It decodes no pixels.

    Attributes:
        rules: The model's media rules.
        tokenizer: The model's tokenizer and chat template.
        tools: The tools that prompts offer the model, if the run has any.
        fatal_warnings: The warnings that make a sample bad, because the model would be trained on
            something other than what the record says.
    """

    bytes_per_value = 1  # of decoded pixels

    def __init__(self, config: RunConfig) -> None:
        """Loads the tokenizer, and measures the template's overhead for `measure`."""
        self._model, self._data, self._objective = config.model, config.data, config.objective
        self.rules, self.tokenizer = self._open_tokenizer(config)
        is_preference = config.data.holds_preferences and not config.data.has_first_rules
        as_generated = bool(config.data.split_turns) or is_preference
        self._chat = ChatRenderer(self.tokenizer, self.rules, as_generated)
        self.tools = ToolSpec(config.tools) if config.tools else None
        if self.tools:
            check_template(self._chat, self.tools, self.rules.image_token)
        self.fatal_warnings: list[str] = []
        uses_answers = config.data.holds != "prompts" and not isinstance(config, AnsweringConfig)
        if uses_answers and not config.data.has_first_rules:
            self.fatal_warnings = [DROPS_ALL_REASONING, DROPS_TOOLS]
            if "enable_thinking" not in config.data.chat_template_kwargs:
                self.fatal_warnings.append(THINKING_IS_OFF)
        self._costs = FlopCounter(config.model)
        self._shortener = TextShortener(config.data, self._count_tokens)
        # Matches the text that the chat template writes for an image or video.
        self._slots = re.compile(any_of(self.rules.placeholders))
        self._image_id = self.tokenizer.token_id(self.rules.image_token)
        self._video_id = self.tokenizer.token_id(self.rules.video_token)
        self._cached_image = lru_cache(maxsize=16384)(self._measure_image)
        self._cached_count = lru_cache(maxsize=1024)(self._count_tokens)
        self._vision_cost = lru_cache(maxsize=16384)(
            lambda grid: self._costs.vision(grid) + self._costs.connector(grid)
        )

        self._tokens_per_byte = self._count_tokens(_ORDINARY_TEXT) / len(_ORDINARY_TEXT)
        # The template's overhead is a fixed part plus a part for each turn. Conversations of one
        # and of two exchanges, in which each text is one token, tell the two apart.
        exchange = (Turn("user", ("a",)), Turn("assistant", ("a",)))
        once, twice = (
            self._count_tokens(self._chat.training_text(Conversation(exchange * n))) for n in (1, 2)
        )
        self._turn_tokens = (twice - once - 1) // 2
        self._template_tokens = once - 2 * self._turn_tokens - 2

    def _open_tokenizer(self, config: RunConfig) -> tuple[MediaRules, Tokenizer]:
        """Returns the model's media rules and its tokenizer."""
        rules = media_rules(config.model, config.data, config.model.token_counter())
        return rules, load_tokenizer(config.model, config.data)

    @property
    def placeholder_ids(self) -> set[int]:
        """The tokens that stand for an image's or video's features."""
        return {id_ for id_ in (self._image_id, self._video_id) if id_ is not None}

    @cached_property
    def identity(self) -> str:
        """Returns a hash of every setting that can change the result of `measure`."""
        settings = [getattr(self._data, name) for name in _SETTINGS_THAT_AFFECT_MEASURE]
        settings += [boxes.box_format(self.rules), self.fatal_warnings]
        costs = (
            self._cached_image(640, 480, None),
            self._costs.decoder(1000),
            self._costs.output_head(1),
        )
        vision, depth = self._model.vision, self._model.vision.temporal_patch_size
        shapes = self._model.family, self._model.tiled_image_size, vision.image_size, depth
        description = (
            repr((settings, costs, shapes, self.rules.size_multiple)) + self.tokenizer.describe()
        )
        if self._objective_fields[0] or self._data.holds != "conversations":
            description += repr(
                (self._objective, self._objective.requirements, *map(list, self._objective_fields))
            )
        if self.tools:
            description += repr((self.tools.schemas, self.tools.environment_class))
        return hashlib.sha256(description.encode()).hexdigest()

    @cached_property
    def _objective_fields(self) -> tuple[Mapping[str, Callable[[Any], Any]], Mapping[str, Any]]:
        """Returns the converter of each record field that the objective reads, and the defaults."""
        objective = self._objective.build()
        return objective.fields, objective.field_defaults

    def _read_fields(self, conversation: Conversation) -> dict[str, Any]:
        """Converts the objective's fields, and removes them from `conversation.unread`."""
        (converters, defaults), fields = self._objective_fields, {}
        for name in conversation.fields if self.tools and self.tools.environment_class else ():
            conversation.unread.pop(name, None)  # an environment's `reset` gets every column
        for name, convert in converters.items():
            conversation.unread.pop(normalize_key(name), None)
            value = conversation.fields.get(normalize_key(name))
            if is_empty(value) and name not in defaults:
                raise SampleError(f"the objective reads {name}, which the record does not have")
            try:
                fields[name] = defaults[name] if is_empty(value) else convert(value)
            except (TypeError, ValueError) as error:
                raise SampleError(f"the objective cannot read {name}: {error}") from None
        return fields

    @property
    def rewrites_earlier_turns(self) -> bool:
        """Whether a prompt and its answer get other tokens once a later turn follows them."""
        return self.tokenizer.template.omits_empty_reasoning

    def samples_of(self, conversation: Conversation) -> list[int]:
        """Returns the argument of `Conversation.sample` for each sample of a record.

        A preference record has a sample for each rejected answer. A conversation has one for each
        supervised answer if `data.split_turns` splits it, and otherwise one in all.
        """
        if self._data.holds != "conversations":
            return list(range(1 + len(conversation.also_rejected)))
        ends, split = conversation.answer_ends, self._data.split_turns
        if split == "auto":
            has_later_turns = bool(ends) and ends != [len(conversation.turns)]
            split = has_later_turns and (
                self.rewrites_earlier_turns
                or any(
                    span.warning == DROPS_EARLIER_REASONING
                    for span in self.reasoning_spans(conversation)
                )
            )
        return ends if split else [0]

    def measure(self, conversation: Conversation) -> Measure:
        """Estimates a sample's size and cost, or raises `SampleError` if it cannot be trained on.

        A simple conversation is estimated from its length in bytes, without tokenizing. Any other,
        and any that might exceed `data.seq_length`, is encoded and measured exactly.
        """
        self._read_fields(conversation)
        if not self._data.has_first_rules and self._may_have_pixel_boxes(conversation):
            raise SampleError(f"{_TYPED_BOX}; {_BOX_UNITS}")
        text_bytes = answer_bytes = media_tokens = patches = cost = media_cost = 0
        is_simple = not conversation.tools and self._data.holds == "conversations"
        for turn in conversation.turns:
            is_simple = is_simple and not (turn.tool_calls or turn.reasoning or turn.role == "tool")
            bytes_before = text_bytes
            for part in turn.parts:
                if isinstance(part, Image):
                    image = self._cached_image(part.width, part.height, part.settings)
                    if not patches and text_bytes == bytes_before:
                        media_cost = image.cost + self._costs.decoder(image.tokens)
                    media_tokens += image.tokens
                    patches += image.placement.patches
                    cost += image.cost
                elif isinstance(part, Video):
                    is_simple = False
                else:
                    text = part if isinstance(part, str) else self._chat.write(part)
                    text_bytes += _utf8_length(text)
            if turn.supervised:
                answer_bytes += text_bytes - bytes_before + 1
        num_turns = len(conversation.turns)
        fixed_tokens = media_tokens + self._template_tokens + num_turns * self._turn_tokens
        # An upper bound: a token is at least one byte, and counting each turn's header twice allows
        # for roles with longer names.
        max_tokens = fixed_tokens + text_bytes + num_turns * self._turn_tokens
        if not is_simple or max_tokens > self._data.seq_length:
            return self._measure_exactly(conversation)
        tokens = fixed_tokens + round(text_bytes * self._tokens_per_byte)
        cost += self._costs.decoder(tokens)
        cost += self._costs.output_head(round(answer_bytes * self._tokens_per_byte))
        return Measure(tokens, patches, cost, media_cost)

    def warnings(self, conversation: Conversation) -> Iterator[str]:
        """Yields a warning for each way in which a usable sample may train the wrong thing."""
        yield from self._chat.warnings(conversation)
        if conversation.rejected and conversation.rejected.turns == conversation.turns:
            yield "the chosen and the rejected answer are the same, so the pair has no effect"
        yield from conversation.warnings
        if self._may_have_pixel_boxes(conversation):
            yield f"{_TYPED_BOX}; {_BOX_UNITS}"

    def _may_have_pixel_boxes(self, conversation: Conversation) -> bool:
        """Returns whether the text has boxes of unstated units that the model would misread."""
        if conversation.has_box_units or not (corners := boxes.typed_corners(conversation)):
            return False
        images = {(m.extent, m.settings): m for m in conversation.media if type(m) is Image}
        for image in images.values():
            placement = self._cached_image(image.width, image.height, image.settings).placement
            rules = rules_with_overrides(self.rules, image.settings)
            if boxes.may_be_pixels(corners, image, placement.transforms[0].sizes[-1], rules):
                return True
        return False

    def reasoning_spans(self, conversation: Conversation) -> list[ReasoningSpan]:
        """Returns the length of each supervised answer's reasoning, and whether it is dropped."""
        if not any(map(has_reasoning, conversation.turns)):
            return []
        shortened = self._shortener.conversation(conversation, truncate=True)
        texts = self._chat.reasoning_texts(shortened)
        return [ReasoningSpan(self._count_tokens(text), warning) for text, warning in texts]

    def encode(self, conversation: Conversation) -> Sample:
        """Encodes a conversation for the run's objective, or raises `SampleError`.

        A preference pair becomes one sample with two branches. For an objective with rollouts, the
        prompt gets a dummy branch of the maximum length for each completion, so that the sample has
        its worst-case size.
        """
        if self._data.holds == "pairs":
            return merge_pair(*self.sides(conversation))
        if isinstance(self._data, QuestionsConfig):
            return self.prompt(conversation)
        if rollouts := self._objective.requirements.rollouts:
            limit = rollouts.max_completion_length
            longest = Branch(np.zeros(limit, dtype=np.int64), limit)
            return with_branches(self.prompt(conversation), [longest] * rollouts.num_generations)
        return self._encode_supervised(conversation, self._training_text(conversation))

    def sides(self, conversation: Conversation) -> list[Sample]:
        """Encodes the chosen and the rejected side of a pair as separate samples.

        A video is shrunk equally in both, by as much as the longer side needs.
        """
        assert conversation.rejected
        sides = conversation, conversation.rejected
        texts, lengths = list(map(self._training_text, sides)), [0, 0]
        if any(isinstance(media, Video) for media in conversation.media):
            lengths = [self._count_tokens(self._slots.sub("", text)) for text in texts]
        return [
            self._encode_supervised(side, text, reserved=max(lengths) - length)
            for side, text, length in zip(sides, texts, lengths, strict=True)
        ]

    def _training_text(self, conversation: Conversation) -> str:
        """Truncates the conversation as `data.truncate` says, and renders it for training."""
        shortened = self._shortener.conversation(conversation, self._data.truncate)
        return self._chat.training_text(shortened)

    def _encode_supervised(
        self, conversation: Conversation, text: str, reserved: int = 0
    ) -> Sample:
        """Encodes rendered text with its labels. Videos leave `reserved` tokens unused."""
        media, truncate = conversation.media, self._data.truncate
        tokens = self._tokenize(text, media, truncate, reserved)
        if not truncate:
            self._check_length(tokens)
        sample = self._build_sample(tokens, media)
        if len(sample) > self._data.seq_length:
            sample = _truncate(sample, self._data.seq_length)
            if not len(sample.targets):
                raise SampleError(
                    f"no answer begins within data.seq_length={self._data.seq_length} of its "
                    f"{len(tokens)} tokens"
                )
        if not len(sample.targets):
            raise SampleError("no assistant text is supervised")
        return replace(sample, fields=self._read_fields(conversation))

    def prompt(self, conversation: Conversation) -> Sample:
        """Encodes the turns before the last answer, followed by the generation prompt.

        Without an assistant turn, all turns are used. The sample's `reference` is the ground truth,
        and its only label row is the last token.
        """
        question = conversation.question
        if self.tools:
            question = replace(question, tools=tuple(self.tools.schemas))
        text = self._chat.prompt_text(self._shortener.conversation(question, truncate=False))
        tokens = self._tokenize(text, question.media, truncate=False)
        self._check_length(tokens)
        sample = self._build_sample(tokens, question.media)
        ground_truth = conversation.true_answer
        reference = self._chat.ground_truth_text(ground_truth) if ground_truth else None
        fields = {}
        if (needs := self._objective.requirements).rollouts:
            fields = (
                {} if isinstance(self._data, QuestionsConfig) else self._read_fields(conversation)
            )
            reference = None if is_empty(reference) else reference
            if reference is None and needs.ground_truth and not conversation.references:
                raise SampleError(
                    "the rewards need a ground truth; add a last assistant turn, or a solution key"
                )
            for name in conversation.fields if needs.all_columns else ():
                conversation.unread.pop(name, None)  # the objective may read any column
        last, target = np.array([len(sample) - 1]), np.zeros(1, dtype=np.int64)
        return replace(
            sample, label_rows=last, targets=target, ground_truth=reference, fields=fields
        )

    def tool_results(self, results: Sequence[tuple[str, tuple[str | Image, ...]]]) -> Sample:
        """Encodes what follows a turn's tool calls, with no labels and with positions from 0.

        Args:
            results: The tool's name and the result's parts, for each call.
        """
        media: list[Media] = [p for _, parts in results for p in parts if isinstance(p, Image)]
        tokens = self._tokenize(self._chat.results_text(results), media, truncate=False)
        return self._build_sample(tokens, media)

    def plain_text(self, turn: Turn) -> str:
        """Returns a turn's text as the model reads it, without its media."""
        return self._chat.plain_text(turn)

    def pictures(self, vision_input: VisionInput) -> list[PIL.Image.Image]:
        """Decodes a vision input as the model sees it: one image, or a video's frames."""
        return list(read_pictures(vision_input.media, [vision_input.transform], self._model.vision))

    def decode_media(
        self, sources: list[MediaToDecode], rows: range, read_media: ReadMedia, hashes: bool
    ) -> DecodedPictures:
        """Decodes a pack's media into the model's inputs. See `decode_pictures`."""
        return decode_pictures(sources, rows, self._model.vision, read_media, hashes)

    def with_media(
        self,
        pack: Pack,
        samples: Sequence[Sample] | Mapping[int, Sample],
        shard: tuple[int, int] = (0, 1),
    ) -> Pack:
        """Returns a pack of `samples` with its media, decoded in this process.

        `shard` is the (rank, size) of the group that shards the patches. Raises `SampleError` if an
        image or video cannot be decoded.
        """
        rows = shard_rows(pack.patches, *shard)
        decoded = self.decode_media(list_media(pack, samples), rows, lambda _: (), False)
        for cause in decoded.causes.values():
            raise SampleError(cause)
        return decoded.fill(pack)

    def _split_at_media(self, text: str, media: list[Media]) -> list[str]:
        """Returns the rendered text before, between and after its images and videos."""
        pieces = self._slots.split(text)
        if len(pieces) != len(media) + 1:
            raise SampleError(
                f"the chat template wrote {len(pieces) - 1} of its {len(media)} images and videos"
            )
        return pieces

    def _count_tokens(self, text: str) -> int:
        return len(self.tokenizer.encode(text)[0])

    def _measure_image(
        self, width: int, height: int, overrides: MediaOverrides | None
    ) -> ImageMeasure:
        """Returns the placement, token count and encoding cost of an image of this size."""
        placement = rules_with_overrides(self.rules, overrides).place_image((width, height))
        text_tokens = self._cached_count(self.rules.opening + placement.text + self.rules.closing)
        cost = self._encoding_cost(placement.transforms)
        return ImageMeasure(placement, placement.tokens + text_tokens - len(placement.runs), cost)

    def _measure_exactly(self, conversation: Conversation) -> Measure:
        """Encodes the conversation in full, and returns its tokens, patches and costs."""
        sample = self.encode(conversation)
        media_cost = 0
        if sample.vision_inputs and _begins_with_media(conversation):
            first = sample.first_transforms
            media_tokens = sum(transform.tokens for transform in first)
            media_cost = self._encoding_cost(first) + self._costs.decoder(media_tokens)
        cost = self._costs.decoder(len(sample)) + self._costs.output_head(len(sample.targets))
        num_patches = sum(transform.patches for transform in sample.transforms)
        return Measure(
            len(sample), num_patches, cost + self._encoding_cost(sample.transforms), media_cost
        )

    def _encoding_cost(self, transforms: Iterable[VisionTransform]) -> int:
        """Returns the forward FLOPs of the vision encoder and the connector for these inputs."""
        return sum(self._vision_cost(transform.grid) for transform in transforms)

    def _check_length(self, tokens: Tokenized) -> None:
        """Raises `SampleError` if there are more tokens than `data.seq_length`."""
        if len(tokens) > self._data.seq_length:
            visual = sum(placement.tokens for placement in tokens.placements)
            raise SampleError(
                f"{len(tokens)} tokens ({visual} for media) are more than "
                f"data.seq_length={self._data.seq_length}"
            )

    def _tokenize(
        self, text: str, media: list[Media], truncate: bool, reserved: int = 0
    ) -> Tokenized:
        """Tokenizes rendered text, in which each slot is replaced by the text for its media.

        Unless `data.video_max_tokens` is set, videos are shrunk until the sample is at most
        `data.seq_length - reserved` tokens long.
        """
        pieces = self._shortener.texts(self._split_at_media(text, media), truncate)

        def tokenize_with(budget: int) -> Tokenized:
            placements = [self._placement(item, budget) for item in media]
            texts = (
                placement.text + after
                for placement, after in zip(placements, pieces[1:], strict=True)
            )
            return Tokenized(*self.tokenizer.encode(pieces[0] + "".join(texts)), placements)

        limit, fixed_budget = self._data.seq_length, self._data.video_max_tokens
        tokens = tokenize_with(fixed_budget or limit)
        if (
            len(tokens) <= limit - reserved
            or fixed_budget
            or all(isinstance(item, Image) for item in media)
        ):
            return tokens
        # Binary search for the budget, because each frame may add text too, such as a timestamp.
        too_large = bisect_right(
            range(limit), limit - reserved, key=lambda budget: len(tokenize_with(budget))
        )
        return tokenize_with(max(too_large - 1, 0))

    def _placement(self, media: Media, budget: int) -> MediaPlacement:
        """Returns an image's or video's token layout. Only a video is fitted to `budget`."""
        if isinstance(media, Image):
            return self._cached_image(media.width, media.height, media.settings).placement
        return video_placement(self.rules, media, budget)

    def _build_sample(self, tokens: Tokenized, media: list[Media]) -> Sample:
        """Expands the placeholders to visual tokens, and computes the positions and labels."""
        runs = [run for placement in tokens.placements for run in placement.runs]
        is_placeholder = (tokens.ids == self._image_id) | (tokens.ids == self._video_id)
        repeats = np.ones(len(tokens.ids), dtype=np.int64)
        repeats[is_placeholder] = [run.tokens for run in runs]
        starts = (repeats.cumsum() - repeats)[is_placeholder].tolist()
        ids = tokens.ids.repeat(repeats)
        vision_inputs = tuple(
            VisionInput(media[number], number, transform)
            for number, placement in enumerate(tokens.placements)
            for transform in placement.transforms
        )
        visual_rows = is_placeholder.repeat(repeats).nonzero()[0]
        edges = accumulate((item.transform.tokens for item in vision_inputs), initial=0)
        label_rows = (tokens.supervised & ~is_placeholder).repeat(repeats)[1:].nonzero()[0]
        return Sample(
            tokens=ids,
            positions=sample_positions(len(ids), zip(starts, runs, strict=True)),
            vision_inputs=vision_inputs,
            vision_rows=tuple(visual_rows[start:stop] for start, stop in pairwise(edges)),
            label_rows=label_rows,
            targets=ids[label_rows + 1],
        )


def open_encoder(config: RunConfig) -> SampleEncoder:
    """Returns the encoder of the run's backend."""
    return processor_encoder(config) if config.model.uses_transformers else SampleEncoder(config)


def _utf8_length(text: str) -> int:
    """Returns the text's length in UTF-8 bytes. Raises `SampleError` for a lone surrogate."""
    try:
        return len(text) if text.isascii() else len(text.encode())
    except UnicodeEncodeError:
        raise SampleError("the text holds half a surrogate pair, which is not Unicode") from None


def _begins_with_media(conversation: Conversation) -> bool:
    """Returns whether the first turn with an image or video has it before any text."""
    turn = next(t for t in conversation.turns if any(isinstance(p, Media) for p in t.parts))
    return isinstance(next(part for part in turn.parts if part != ""), Media)


def _truncate(sample: Sample, length: int) -> Sample:
    """Truncates a sample to `length` tokens. An image or video that would be cut is dropped."""
    kept = sum(rows[-1] < length for rows in sample.vision_rows)
    if kept < len(sample.vision_inputs):
        vision_inputs = sample.vision_inputs
        while kept and vision_inputs[kept - 1].place == vision_inputs[kept].place:
            kept -= 1
        length = min(length, int(sample.vision_rows[kept][0]))
    labelled = sample.label_rows < length - 1
    return Sample(
        tokens=sample.tokens[:length],
        positions=sample.positions[:, :length],
        vision_inputs=sample.vision_inputs[:kept],
        vision_rows=sample.vision_rows[:kept],
        label_rows=sample.label_rows[labelled],
        targets=sample.targets[labelled],
    )
