"""Turns generated tokens into an `Answer`, with its text and its confidence."""

from functools import partial
from typing import Any

from nemo_vlm.config.run import GenerationConfig
from nemo_vlm.data.encoding.tokenizer import Tokenizer
from nemo_vlm.evaluation.answers import Answer
from nemo_vlm.evaluation.confidence import field_confidence, least_probability
from nemo_vlm.evaluation.final_answer import final_answer
from nemo_vlm.evaluation.json_fields import parse_json
from nemo_vlm.evaluation.page import MAX_ANSWERS_WITH_IMAGES
from nemo_vlm.generation.guides import guide_for
from nemo_vlm.generation.sampling import SamplingOptions
from nemo_vlm.generation.slots import Continuation
from nemo_vlm.generation.text import TextStream, find_stop


def answer_options(
    settings: GenerationConfig,
    tokenizer: Tokenizer,
    options: SamplingOptions = SamplingOptions(),  # noqa: B008
) -> SamplingOptions:
    """Returns `options` with the settings' guide, and with the probabilities for `read_answer`."""
    return options._replace(guide=guide_for(settings, tokenizer), probabilities=True)


def read_answer(
    continuation: Continuation,
    tokenizer: Tokenizer,
    settings: GenerationConfig,
    ground_truth: str | None = None,
) -> Answer:
    """Decodes a continuation that was generated with `answer_options`.

    Args:
        continuation: The tokens and their probabilities.
        tokenizer: The model's tokenizer.
        settings: The settings that it was generated with.
        ground_truth: What the answer will be scored against.
    """
    tokens, probabilities = continuation.tokens, continuation.probabilities
    prediction = tokenizer.decode_answer(tokens)
    if settings.stop:
        text = tokenizer.decode(tokens, control_tokens=True)
        if (stop := find_stop(text, settings.stop, tokenizer.template)) is not None:
            prediction = prediction.removesuffix(text[stop:].rstrip()).rstrip()
    fields, episode = {}, continuation.episode
    if parse_json(answer := final_answer(prediction)) is not None:
        stream = _stream(tokenizer, tokens)
        fields = field_confidence(answer, stream.text, stream.spans, probabilities)
    return Answer(
        continuation.index,
        prediction,
        ground_truth,
        cut_off=not (continuation.completed if settings.json_schema else continuation.ended),
        confidence=least_probability(probabilities[_reasoning_length(tokenizer, tokens) :]),
        field_confidence=fields,
        turns=episode.transcript(continuation.index < MAX_ANSWERS_WITH_IMAGES) if episode else (),
    )


def _reasoning_length(tokenizer: Tokenizer, tokens: list[int]) -> int:
    """Returns how many tokens come before the answer, or 0 if no reasoning ends before it."""
    closing = tokenizer.template.reasoning_tags[1]
    if not tokenizer.template.may_reason:
        return 0
    stream = _stream(tokenizer, tokens, control_tokens=True)
    _, is_closed, answer = stream.text.rpartition(closing)
    start = len(stream.text) - len(answer)
    return sum(end <= start for _, end in stream.spans) if is_closed and answer else 0


def _stream(tokenizer: Tokenizer, tokens: list[int], **decode_options: Any) -> TextStream:
    stream = TextStream(partial(tokenizer.decode, **decode_options))
    for token in tokens:
        stream.add(token)
    return stream
