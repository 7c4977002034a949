"""Implements `generation.json_schema` and `generation.stop`, as guides of the decoding loop."""

import json
import logging
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray
from torch import Tensor

from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.json_schema import json_grammar
from nemo_vlm.config.run import GenerationConfig
from nemo_vlm.data.batching.pack import Ints
from nemo_vlm.data.encoding.tokenizer import Tokenizer
from nemo_vlm.generation.sampling import Guide
from nemo_vlm.generation.slots import UNREADABLE
from nemo_vlm.generation.text import TextStream, find_stop
from nemo_vlm.parallel.mappings import to_device

log = logging.getLogger(__name__)


def guide_for(settings: GenerationConfig, tokenizer: Tokenizer) -> Guide | None:
    """Returns the guide that the settings ask for, if any."""
    if settings.json_schema:
        return SchemaGuide(settings.json_schema, tokenizer)
    return StopGuide(settings.stop, tokenizer) if settings.stop else None


class StopGuide:
    """Ends an answer when its text, after any reasoning, holds one of the `stops`."""

    def __init__(self, stops: Sequence[str], tokenizer: Tokenizer) -> None:
        self._stops, self._template = stops, tokenizer.template
        self._decode = partial(tokenizer.decode, control_tokens=True)
        self._streams: dict[int, TextStream] = {}

    def start(self, slots: Ints) -> None:
        self._streams |= {slot: TextStream(self._decode) for slot in slots.tolist()}

    def mask(self, logits: Tensor, slots: Ints) -> None:
        """Allows every token."""

    def advance(self, slots: Ints, tokens: Ints) -> NDArray[np.bool_]:
        return np.array(list(map(self._reaches_stop, slots.tolist(), tokens.tolist())))

    def _reaches_stop(self, slot: int, token: int) -> bool:
        stream = self._streams[slot]
        if token == UNREADABLE or not (added := stream.add(token)):
            return False
        is_in_new_text = any(stop in stream.text[-len(stop) - len(added) :] for stop in self._stops)
        return is_in_new_text and find_stop(stream.text, self._stops, self._template) is not None


class SchemaGuide:
    """Allows only the tokens with which an answer can still follow a JSON Schema.

    If the chat template lets the model reason first, the reasoning is free. An answer is complete
    exactly when its JSON is complete and valid.
    """

    def __init__(self, schema: str, tokenizer: Tokenizer) -> None:
        self._initial = _initial_matcher(schema, tokenizer)
        self._matchers: dict[int, LLMatcher] = {}
        self._has_warned = False

    def start(self, slots: Ints) -> None:
        self._matchers |= {slot: self._initial.deep_copy() for slot in slots.tolist()}

    def mask(self, logits: Tensor, slots: Ints) -> None:
        # A GPU is still running the forward pass while the host computes this.
        masks = b"".join([self._matchers[slot].compute_bitmask() for slot in slots.tolist()])
        bits = np.frombuffer(masks, dtype=np.uint8).reshape(len(slots), -1)
        # `count` pads with zeros, which rules out the logits that have no token.
        allowed = np.unpackbits(bits, axis=1, count=logits.shape[1], bitorder="little")
        logits.masked_fill_(to_device(allowed == 0, logits.device), -torch.inf)

    def advance(self, slots: Ints, tokens: Ints) -> NDArray[np.bool_]:
        return np.array(list(map(self._completes, slots.tolist(), tokens.tolist())))

    def _completes(self, slot: int, token: int) -> bool:
        """Consumes a token. After an error, the mask allows only stop tokens."""
        matcher = self._matchers[slot]
        if token == UNREADABLE:
            return False
        if matcher.consume_token(token):
            return matcher.is_stopped()
        if not self._has_warned:
            cause, self._has_warned = matcher.get_error().partition("\n")[0], True
            log.warning("generation.json_schema had to cut off an answer: %s", cause)
        return False


@lru_cache(maxsize=4)
def _initial_matcher(schema: str, tokenizer: Tokenizer) -> LLMatcher:
    """Compiles the schema for a tokenizer."""
    matcher = LLMatcher(
        _guidance_tokenizer(tokenizer),
        json_grammar(schema, _reasoning_rules(tokenizer)),
        log_level=0,
        limits=LLParserLimits(verbose_errors=False),
    )
    matcher.compute_bitmask()  # so that every copy starts with this work done
    require(
        not matcher.is_error(),
        f"generation.json_schema cannot be enforced: {matcher.get_error():.300}. Simplify it.",
    )
    return matcher


def _reasoning_rules(tokenizer: Tokenizer) -> str:
    """Returns the Lark rules for the reasoning before an answer, or "" if there can be none."""
    template = tokenizer.template
    if not template.may_reason:
        return ""
    (opening, closing), (opening_id, closing_id) = template.reasoning_tags, _tag_ids(tokenizer)
    thought = f"thought: /(?s:.*)/ <[{closing_id}]>"
    if closing_id is None:
        thought = f"thought[lazy]: /(?s:.*)/ {json.dumps(closing)}"
    if template.opens_reasoning:
        return f"preamble: thought\n{thought}"
    opens = json.dumps(opening) if opening_id is None else f"<[{opening_id}]>"
    return f"preamble: ({opens} thought)?\n{thought}"


def _tag_ids(tokenizer: Tokenizer) -> list[int | None]:
    """Returns the tokens that open and close reasoning, with None for a tag that has no token."""
    tags = tokenizer.template.reasoning_tags
    return [tokenizer.token_id(tag[: tag.index(">") + 1]) for tag in tags]


class _Vocabulary:
    """A tokenizer's tokens as bytes, in the form that llguidance's `TokenizerWrapper` takes.

    Left to itself, llguidance takes every added token such as `<loc_12>` for a control token, and
    keeps it out of JSON strings.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.bos_token_id, self.eos_token_id = None, tokenizer.stop_ids[0]
        self._parsed = LLTokenizer(tokenizer.to_json(), eos_token=self.eos_token_id, slices=[])
        self.tokens = [self._parsed.decode_bytes([id_]) for id_ in range(self._parsed.vocab_size)]
        special = {*tokenizer.control_ids, *tokenizer.stop_ids, *_tag_ids(tokenizer)}
        self.special_token_ids = [id_ for id_ in special if id_ is not None]

    def __call__(self, text: bytes) -> list[int]:
        return self._parsed.tokenize_bytes(text)


@lru_cache(maxsize=2)
def _guidance_tokenizer(tokenizer: Tokenizer) -> LLTokenizer:
    """Converts a tokenizer for llguidance, which takes up to a few seconds."""
    try:
        wrapper = TokenizerWrapper(_Vocabulary(tokenizer))
        return LLTokenizer(wrapper, eos_token=list(tokenizer.stop_ids))
    except ValueError as error:
        raise UserError(
            f"generation.json_schema does not work with this tokenizer: {error!s:.200}. Unset it."
        ) from None
