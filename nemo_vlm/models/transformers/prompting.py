"""Finds how a checkpoint's chat template and processor write images and videos in a prompt."""

import io
import re
import secrets
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from transformers.utils.chat_template_utils import render_jinja_template

from nemo_vlm.checkpoint.pretrained.sources import locate_model_files, read_json
from nemo_vlm.config.errors import require
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.config.run import DataConfig
from nemo_vlm.data.conversation import Image, SampleError
from nemo_vlm.data.encoding.sample import VisionInput
from nemo_vlm.data.encoding.template import TemplateFailure
from nemo_vlm.data.encoding.tokenizer import SUPERVISION, chosen_template, wrap_tokenizer
from nemo_vlm.models.media.placement import VisionTransform
from nemo_vlm.models.transformers.inputs import digest_of
from nemo_vlm.models.transformers.processor import Processor
from nemo_vlm.models.transformers.spec import ProcessorRules

# For a model that has no chat template, such as Florence-2: the question, and then the answer. The
# comment tells an export's template from a checkpoint's own.
_PLAIN_MARK = "{#- The processor writes the prompt's media and special tokens. #}"
_PLAIN = """\
{% for message in messages %}{{ START if message.role == 'assistant' }}\
{% if message.content is string %}{{ message.content }}{% else %}\
{% for part in message.content %}{{ part.text if part.type == 'text' else IMAGE }}{% endfor %}\
{% endif %}{{ END if message.role == 'assistant' }}{{ '\\n' if message.role == 'system' }}\
{% endfor %}"""
_END_AFTER_LAST_ANSWER = """\
{{- STOP if messages[-1].role == 'assistant' and not add_generation_prompt }}"""
_END_AFTER_EACH_ANSWER = """\
{%- set ended = namespace(messages=[]) %}
{%- for message in messages %}
    {%- set content = message.content %}
    {%- if message.role == 'assistant' and content is string %}
        {%- set content = content + eos_token %}
    {%- elif message.role == 'assistant' %}
        {%- set last = dict(content[-1], text=content[-1].text + eos_token) %}
        {%- set content = content[:-1] + [last] %}
    {%- endif %}
    {%- set ended.messages = ended.messages + [dict(message, content=content)] %}
{%- endfor %}
{%- set messages = ended.messages %}
"""
_UNWRITTEN = f"\uf8ff{secrets.token_hex(6)}"  # stands for an image that the processor places itself
_MEDIA_TOKEN = re.compile(r"\w*(image|img|video|vision|boi|eoi)\w*_token")  # delimiters too
_MEDIA_ID_KEYS = ("image_token_id", "video_token_id", "audio_token_id")


class Prompting:
    """Holds the tokenizer and the placeholders that go with a processor.

    Attributes:
        rules: The placeholders, and the text that the template writes around one.
        tokenizer: The processor's tokenizer, with the run's chat template.
        placeholder_ids: The tokens that stand for features, which must never be sampled.
        is_plain: Whether the checkpoint has no chat template, so that its processor completes the
            prompt.
    """

    def __init__(self, processor: Processor, model: ModelConfig, data: DataConfig) -> None:
        self._processor, hf = processor, processor.hf
        folder = Path(locate_model_files(model, assets=True))
        self.rules = rules = ProcessorRules(model, data)
        image, video = (getattr(hf, f"{kind}_token", None) for kind in ("image", "video"))
        rules.image_token = str(image or _UNWRITTEN)
        source = chosen_template(folder, hf.tokenizer, data)
        self.is_plain = not source or _PLAIN_MARK in source
        if self.is_plain and not self._takes_placeholder():
            rules.image_token = _UNWRITTEN
        ids = (
            getattr(each, key, None) for each in (hf, processor.config) for key in _MEDIA_ID_KEYS
        )
        self.placeholder_ids = {id_ for id_ in ids if isinstance(id_, int)}
        media = [*filter(None, hf.tokenizer.convert_ids_to_tokens(sorted(self.placeholder_ids)))]
        named = (hf.tokenizer.special_tokens_map | vars(hf)).items()
        media += [str(token) for name, token in named if _MEDIA_TOKEN.fullmatch(name) and token]
        media += [str(token) for token in (image, video) if token]
        # The tokens themselves, as their text alone would lose their handling of spaces.
        added = [t for t in hf.tokenizer.added_tokens_decoder.values() if t.content in media]
        hf.tokenizer.add_tokens(added, special_tokens=True)
        source = self._with_end_of_turn(source, folder) if source else self._plain_template()
        self.tokenizer = wrap_tokenizer(hf.tokenizer, folder, source, media, data)
        if written := self._written_for("image"):
            if rules.image_token not in written:  # the processor replaces another token
                controls = self.tokenizer.control_ids
                ids_written = [i for i in self.tokenizer.encode(written)[0] if i in controls]
                require(
                    ids_written,
                    f"The chat template writes {written!r} for an image, where the model's "
                    f"processor expects {rules.image_token}. Correct it with data.chat_template.",
                )
                rules.image_token = self.tokenizer.decode(ids_written[:1], control_tokens=True)
            rules.opening, _, rules.closing = written.partition(rules.image_token)
        rules.video_token = str(video) if processor.takes_video else rules.image_token

    def split(self, text: str) -> tuple[str, str]:
        """Splits rendered text into what the processor gets, and what follows its tokens.

        Without a chat template the processor completes the prompt, so it must not get the answer.
        """
        text = text.replace(_UNWRITTEN, "")
        prompt, marker, answer = text.partition(SUPERVISION)
        if self.is_plain and self.rules.image_token in answer:
            raise SampleError("this model takes images only before its first answer")
        return (prompt, marker + answer) if self.is_plain else (text, "")

    def processed_example(self) -> bytes:
        """Returns a hash of the model's inputs for one image, to compare two processors."""
        image = VisionInput(made_up_image(), 0, VisionTransform((1, 1, 1), 0, ((128, 96),)))
        text = self.rules.opening + self.rules.image_token + self.rules.closing + "a"
        processed = self._processor(self.split(text)[0], [image])
        return digest_of([processed.ids, processed.media])

    def _takes_placeholder(self) -> bool:
        """Returns whether the processor expects the image token in its text."""
        image = VisionInput(Image(b"", 64, 64), 0, VisionTransform((1, 1, 1), 0, ((64, 64),)))

        def length(text: str) -> int:
            try:
                return len(self._processor(text, [image], blank=True).ids)
            except SampleError:
                return 0

        # A processor that places the image itself rejects the token, or leaves it as one more.
        token = self.rules.image_token
        return token != _UNWRITTEN and length(f"{token}a") not in (0, length("a") + 1)

    def _plain_template(self) -> str:
        tokenizer = self._processor.hf.tokenizer
        config, bos = self._processor.config, tokenizer.bos_token_id
        # BART's answers begin with a token that its decoder does not start from.
        start = getattr(config.get_text_config(decoder=True), "decoder_start_token_id", None)
        is_separate = config.is_encoder_decoder and start not in (None, bos)
        is_separate = is_separate and tokenizer.encode("a")[0] == bos
        image = self.rules.image_token.replace(_UNWRITTEN, "")
        source = _PLAIN.replace("START", "bos_token" if is_separate else "''")
        source = source.replace("END", "eos_token" if tokenizer.eos_token else "sep_token")
        return _PLAIN_MARK + source.replace("IMAGE", repr(image))

    def _with_end_of_turn(self, source: str, folder: Path) -> str:
        """Returns a template that ends an answer with a stop token, so that the model learns to.

        LLaVA 1.5's writes none. GLM's relies on the token that opens the user's next turn.
        """
        tokenizer = self._processor.hf.tokenizer
        question, answer = (
            {"role": role, "content": [{"type": "text", "text": role.upper() + "TEXT"}]}
            for role in ("user", "assistant")
        )

        def after_answer(messages: list[Any]) -> str:
            options = {"chat_template": source, **tokenizer.special_tokens_map}
            rendered: Any = render_jinja_template([messages], **options)
            return rendered[0][0].partition("ASSISTANTTEXT")[2]

        try:
            at_end, before_next = (
                after_answer([question, answer]),
                after_answer([question, answer, question]),
            )
        except Exception:  # a template can raise anything, which `Template` then reports
            return source
        if not tokenizer.eos_token or any(t in at_end for t in tokenizer.get_added_vocab()):
            return source
        stops = read_json(folder / "generation_config.json").get("eos_token_id")
        for stop in tokenizer.convert_ids_to_tokens(stops) if isinstance(stops, list) else ():
            if stop and before_next.startswith(stop):
                return source + _END_AFTER_LAST_ANSWER.replace("STOP", repr(stop))
        return _END_AFTER_EACH_ANSWER + source

    def _written_for(self, kind: str) -> str:
        """Returns the text that the chat template writes for an image or video, if any."""
        question = {"type": "text", "text": "QUESTION"}
        try:
            without, with_media = (
                self.tokenizer.template.render([{"role": "user", "content": content}])
                for content in ([question], [{"type": kind}, question])
            )
        except TemplateFailure:
            return ""
        token = self.rules.image_token
        start = len(commonprefix([without, with_media]))  # noqa: RUF071
        start = min(start, with_media.index(token)) if token in with_media else start
        stop = start + len(with_media) - len(without)
        if token in with_media:  # SmolVLM's template leaves out a space before an image
            stop = max(stop, with_media.index(token) + len(token))
        written = with_media[start:stop]
        return "" if "'type'" in written else written.strip()  # it printed the list of parts


def made_up_image() -> Image:
    """Returns a small picture of noise, which is the same every time."""
    pixels = np.random.default_rng(0).integers(256, size=(96, 128, 3), dtype=np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return Image(file.getvalue(), 128, 96)
