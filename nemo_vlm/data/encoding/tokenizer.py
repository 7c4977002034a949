"""Converts text to token ids and back, so that users' text never becomes a control token."""

import json
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from nemo_vlm.checkpoint.pretrained.sources import locate, read_json
from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.config.run import DataConfig
from nemo_vlm.config.tools import WITH_TOOLS
from nemo_vlm.data.batching.pack import Ints
from nemo_vlm.data.encoding.template import (
    THINK_TAGS,
    Template,
    chatml,
    strip_exported_defaults,
    with_tools,
)
from nemo_vlm.data.encoding.vocabulary import MARKUP, append_tokens, byte_backend, media_tokens
from nemo_vlm.imports import without_garbage_collection
from nemo_vlm.models.media.rules import MediaRules
from nemo_vlm.models.registry import RULES
from nemo_vlm.models.transformers.spec import processor_prompting

_CONTROL_NAMES = ("bos_token", "eos_token", "pad_token", "unk_token")

# Internal markers. They are lone surrogates, which valid text never contains.
ESCAPE = "\ud800"  # breaks up a special token that a user typed
SUPERVISION = "\ud801"  # comes before and after each supervised span


class Tokenizer:
    """A Hugging Face tokenizer together with its chat template.

    Control tokens are the special tokens that structure a chat, such as `<|im_end|>` and the image
    placeholder. One that appears in a user's text is encoded as ordinary text (see `escape`).

    Attributes:
        template: The chat template.
        stop_ids: The tokens that end generation.
        control_ids: The control tokens, which `decode` leaves out.
        response_template: How transformers parses the model's answers, if the checkpoint says.
    """

    response_template: dict[str, Any] | None = None

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        chat_template: str,
        named_tokens: dict[str, str],
        eos_ids: Iterable[int],
        write_files: Callable[[Path], object],
        media_tokens: Iterable[str] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        """Probes the chat template, and finds the control tokens.

        Args:
            backend: The tokenizer from the `tokenizers` library.
            chat_template: The Jinja source of the chat template.
            named_tokens: Special tokens by name, such as `eos_token`, for the template.
            eos_ids: Tokens that end generation, besides the template's end of turn.
            write_files: Saves the tokenizer's files in a folder.
            media_tokens: The placeholders and delimiters of images and videos.
            variables: `data.chat_template_kwargs`.
        """
        self._backend, self._write_files = backend, write_files
        added = backend.get_added_tokens_decoder()
        self._special = {token.content: id_ for id_, token in added.items() if token.special}
        special = {text: id_ for text, id_ in self._special.items() if text not in MARKUP}
        self.template = Template(
            chat_template, named_tokens, re.compile(any_of(special)), variables
        )
        ends = self.template.end_of_turn, self.template.end_of_call
        self.stop_ids = tuple(dict.fromkeys([*(special[end] for end in ends), *eos_ids]))
        # Special tokens that are not control tokens stay available for training data to use.
        named = [token for name, token in named_tokens.items() if name in _CONTROL_NAMES]
        reserved = "\n".join([chat_template, self.template.probe_output, *named, *media_tokens])
        self._control = {
            text: id_ for text, id_ in special.items() if text in reserved or id_ in self.stop_ids
        }
        self.control_ids = frozenset(self._control.values())
        self._control_pattern = re.compile(any_of(self._control))

        # The backend cannot tell a template's special tokens from a user's. So this copy parses
        # none, and `encode` replaces each real one with a random stand-in that nobody can type.
        self._plain = tokenizers.Tokenizer.from_str(backend.to_str())
        self._plain.encode_special_tokens = True
        self._plain.post_processor = None
        self._plain.no_truncation()
        self._plain.no_padding()
        self._stand_in = f"\uf8ff{secrets.token_hex(6)}"
        self._plain.add_tokens([tokenizers.AddedToken(self._stand_in, normalized=False)])
        self._stand_in_id = self._plain.token_to_id(self._stand_in)
        self._markers = re.compile(f"({any_of([*self._special, ESCAPE, SUPERVISION])})")
        self._added_tokens = {token.content: token for token in added.values()}

    def __len__(self) -> int:
        return self._backend.get_vocab_size()

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def vocabulary(self) -> dict[str, int]:
        """Returns the id of every token, including added tokens."""
        return self._backend.get_vocab()

    def to_json(self) -> str:
        """Returns the tokenizer in the format of tokenizer.json."""
        return self._backend.to_str()

    def describe(self) -> str:
        """Returns a string that contains everything that affects a conversation's ids."""
        return self._backend.to_str() + self.template.source + repr(self.template.variables)

    def escape(self, text: str) -> str:
        """Returns a user's text with its control tokens broken up, so they are encoded as text."""
        if not text.isascii():
            text.encode()  # raises on a lone surrogate, which could pass for one of our markers
        return self._control_pattern.sub(lambda match: match[0][0] + ESCAPE + match[0][1:], text)

    def encode(self, text: str) -> tuple[Ints, NDArray[np.bool_]]:
        """Tokenizes text in which users' content has been passed through `escape`.

        Returns:
            The `[tokens]` ids, and a `[tokens]` mask of those that end between a pair of
            `SUPERVISION` markers.
        """
        plain, special_ids, span_edges = "", [], []
        pieces = self._markers.split(text)
        for number in range(1, len(pieces), 2):
            before, marker = pieces[number - 1], pieces[number]
            if marker in self._special:
                token = self._added_tokens[marker]
                plain += (before.rstrip() if token.lstrip else before) + self._stand_in
                if token.rstrip:
                    pieces[number + 1] = pieces[number + 1].lstrip()
                special_ids.append(self._special[marker])
            else:
                plain += before
                if marker == SUPERVISION:
                    span_edges.append(len(plain))
        encoding = self._plain.encode(plain + pieces[-1], add_special_tokens=False)
        ids = np.array(encoding.ids, dtype=np.int64)
        ids[ids == self._stand_in_id] = special_ids
        ends = np.array([end for _, end in encoding.offsets], dtype=np.int64)
        return ids, np.searchsorted(span_edges, ends) % 2 == 1

    def decode(self, ids: Sequence[int] | Ints, *, control_tokens: bool = False) -> str:
        """Returns the text of the ids. Control tokens are left out unless `control_tokens`."""
        kept = [int(id_) for id_ in ids if control_tokens or id_ not in self.control_ids]
        return self._backend.decode(kept, skip_special_tokens=False)

    def decode_answer(self, ids: Sequence[int]) -> str:
        """Decodes a generated answer, with its reasoning in `<think>` tags for every model.

        Reasoning that the model delimits with control tokens is converted to `<think>` tags. If the
        generation prompt already opened the reasoning, the opening tag is added back.
        """
        opening, closing = self.template.reasoning_tags
        opening_text = self._control_pattern.sub("", opening)
        if (closing_id := self._control.get(closing)) in ids:
            split_at = ids.index(closing_id)
            reasoning = self.decode(ids[:split_at]).removeprefix(opening_text).strip()
            return with_reasoning(reasoning, self.decode(ids[split_at:]).strip())
        text = self.decode(ids)
        is_opened = closing_id is not None and self.decode(ids, control_tokens=True).startswith(
            opening
        )
        if is_opened or (self.template.opens_reasoning and not text.lstrip().startswith(opening)):
            text = f"{THINK_TAGS[0]}\n{text.removeprefix(opening_text)}"
        return text.strip()

    def decode_completion(self, ids: Sequence[int]) -> str:
        """Decodes only the generated tokens, as TRL does for a reward function."""
        # `decode` would drop reasoning delimiters that are control tokens.
        has_control_delimiters = self.template.reasoning_tags[1] in self._control
        return self.decode_answer(ids) if has_control_delimiters else self.decode(ids)

    def save(self, folder: Path) -> None:
        """Saves the tokenizer and the template in use, for transformers' AutoTokenizer."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self._write_files(folder)
        (folder / "chat_template.jinja").write_text(self.template.source, encoding="utf-8")


def with_reasoning(reasoning: str, answer: str) -> str:
    """Returns the answer preceded by its reasoning in `<think>` tags, as the metrics expect."""
    return f"{THINK_TAGS[0]}\n{reasoning}\n{THINK_TAGS[1]}\n\n{answer}" if reasoning else answer


def any_of(texts: Iterable[str]) -> str:
    """Returns a regular expression that matches any of these strings, the longest first."""
    return "|".join(map(re.escape, sorted(set(texts), key=len, reverse=True))) or "(?!)"


def load_tokenizer(model: ModelConfig, data: DataConfig) -> Tokenizer:
    """Loads `model.tokenizer` with the run's chat template, and checks that it fits the decoder."""
    if model.uses_transformers:
        return processor_prompting(model, data).tokenizer
    rules = RULES[model.family]
    if model.tokenizer == "bytes":
        tokenizer = _byte_tokenizer(rules, data, model.add_tokens)
    else:
        tokenizer = _published_tokenizer(model.tokenizer, rules, data, model.add_tokens)
    # A placeholder is never embedded, so only its id may lie past the embedding table.
    check_has_rows(model, tokenizer.vocabulary(), (rules.image_token, rules.video_token))
    return tokenizer


def check_has_rows(
    model: ModelConfig, vocabulary: Mapping[str, int], never_embedded: Collection[str | None] = ()
) -> None:
    """Raises a `UserError` unless the decoder has a row for each token of a loaded tokenizer."""
    require(
        {vocabulary[token] for token in model.add_tokens} <= set(model.add_token_ids),
        f"transformers numbers the tokens of {model.tokenizer} unlike its tokenizer.json. "
        "Load it with AutoTokenizer, call save_pretrained, and set model.tokenizer to the result.",
    )
    size = model.decoder.vocab_size
    extra = [text for text, id_ in vocabulary.items() if id_ >= size and text not in never_embedded]
    if not extra:
        return
    last = max(extra, key=vocabulary.__getitem__)
    fix = f"Set model.decoder.vocab_size={vocabulary[last] + 1}"
    if model.pretrained or model.decoder.pretrained:
        fix = f"To train rows for the others, such as {last!r}, list them in model.add_tokens"
    raise UserError(
        f"The tokenizer ({model.tokenizer}) has {vocabulary[last] + 1} tokens, but the decoder has "
        f"only {size}. {fix}, or change model.tokenizer."
    )


def _byte_tokenizer(
    rules: type[MediaRules], data: DataConfig, new_tokens: Sequence[str]
) -> Tokenizer:
    """Builds a tokenizer with one token for each byte, which needs no download."""
    backend, media = byte_backend(rules), media_tokens(rules)
    named = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    append_tokens(backend, new_tokens)

    def write_files(folder: Path) -> None:
        backend.save(str(folder / "tokenizer.json"))
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", **named}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))

    template = data.chat_template or chatml(rules)
    if template == WITH_TOOLS:
        template = with_tools(chatml(rules))
    return Tokenizer(backend, template, named, [], write_files, media, data.chat_template_kwargs)


def _published_tokenizer(
    model_name: str, rules: type[MediaRules], data: DataConfig, new_tokens: Sequence[str]
) -> Tokenizer:
    """Loads the tokenizer of a Hugging Face model from a folder or from the Hub."""
    with without_garbage_collection():
        from transformers import AutoTokenizer

    folder = Path(locate(model_name, weights=False).assets)
    try:
        published = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        backend = published.backend_tokenizer
    except Exception as error:  # tokenizers raises plain Exceptions
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"The tokenizer of {model_name} does not load ({cause}). "
            "Set model.tokenizer to a model that has a tokenizer.json."
        ) from None
    # Without its files, transformers builds a tokenizer that has only special tokens.
    if backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()):
        raise UserError(f"{model_name} has no tokenizer files. Add them, or set model.tokenizer.")
    if missing := [token for token in rules.required_tokens if backend.token_to_id(token) is None]:
        raise UserError(
            f"The tokenizer of {model_name} lacks {missing[0]}, which this family needs. "
            "Set model.tokenizer to one of this family's models."
        )
    media = (rules.image_token, *rules.required_tokens)
    special = {
        token.content for token in backend.get_added_tokens_decoder().values() if token.special
    }
    published.add_tokens([token for token in media if token not in special], special_tokens=True)
    append_tokens(backend, new_tokens)
    template = chosen_template(folder, published, data)
    template = template or chatml(rules, backend.token_to_id("<|im_end|>") is not None)
    return wrap_tokenizer(published, folder, template, media_tokens(rules), data)


def chosen_template(folder: Path, published: Any, data: DataConfig) -> str | None:
    """Returns `data.chat_template`, or the processor's, or else the tokenizer's."""
    if data.chat_template and data.chat_template != WITH_TOOLS:
        return data.chat_template
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text(encoding="utf-8-sig")
    if (file := folder / "chat_template.json").is_file():
        template = read_json(file).get("chat_template")
        require(template, f'{file} has no "chat_template". Copy or download it again.')
        return template
    template = published.chat_template
    return template.get("default") if isinstance(template, dict) else template


def wrap_tokenizer(
    published: Any, folder: Path, template: str, media: list[str], data: DataConfig
) -> Tokenizer:
    """Returns the `Tokenizer` of a transformers tokenizer that was loaded from `folder`."""
    named = {
        name: token
        for name, token in published.special_tokens_map.items()
        if isinstance(token, str)
    }
    published.chat_template = template = strip_exported_defaults(template)
    if data.chat_template == WITH_TOOLS:
        published.chat_template = template = with_tools(template)
    stops = read_json(folder / "generation_config.json").get("eos_token_id")
    eos_ids = [published.eos_token_id, *(stops if isinstance(stops, list) else [stops])]
    known_ids = [id_ for id_ in eos_ids if id_ is not None]
    backend, save = published.backend_tokenizer, published.save_pretrained
    variables = data.chat_template_kwargs
    tokenizer = Tokenizer(backend, template, named, known_ids, save, media, variables)
    tokenizer.response_template = getattr(published, "response_template", None)
    return tokenizer
