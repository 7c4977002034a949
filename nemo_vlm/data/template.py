"""Wraps a chat template, and learns its behaviour by rendering small conversations."""

import re
from typing import Any

from nemo_vlm.config.errors import UserError
from nemo_vlm.families.media.rules import MediaRules

Message = dict[str, Any]

_CHATML = """\
{% if tools %}{{ '<|im_start|>system\\n<tools>\\n' }}{% for tool in tools %}\
{{ tool | tojson }}{{ '\\n' }}{% endfor %}{{ '</tools><|im_end|>\\n' }}{% endif %}\
{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}\
{% if message.content is string %}{{ message.content }}{% else %}\
{% for part in message.content or [] %}{% if part.type == 'text' %}{{ part.text }}\
{% elif part.type == 'video' %}VIDEO{% else %}IMAGE{% endif %}{% endfor %}{% endif %}\
{% for call in message.tool_calls or [] %}{{ '\\n' if message.content or not loop.first }}\
{{ '<tool_call>\\n' }}{{ (call.function or call) | tojson }}{{ '\\n</tool_call>' }}{% endfor %}\
{{ '<|im_end|>\\n' }}{% endfor %}\
{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


def chatml(rules: type[MediaRules], has_end_token: bool = True) -> str:
    """Returns ChatML, for a model with no template. Without its end token, it uses the model's."""
    source = _CHATML.replace("IMAGE", rules.opening + rules.image_token + rules.closing)
    source = source.replace("VIDEO", rules.opening + rules.video_token + rules.closing)
    return source if has_end_token else source.replace("<|im_end|>", "' + eos_token + '")


class TemplateFailure(Exception):
    """Means that the template raised an error on these messages."""


class Template:
    def __init__(self, source: str, named_tokens: dict[str, str], control: re.Pattern[str]) -> None:
        """Probes the template with small conversations.

        `named_tokens` holds tokens such as bos_token, and `control` matches any special token.
        """
        self.source, self._named_tokens = source, named_tokens
        self.written = ""  # all that it wrote for the conversations that it was tried on
        self.takes_strings = self._shows([_message("user", "QUESTION")], "QUESTION")
        question, answer = self.message("user", "QUESTION"), self.message("assistant", "ANSWER")
        try:
            chat = self.render([question, answer])
            prompt = self.render([question], prompt=True)
            self.generation_prompt = prompt.removeprefix(self.render([question]))
        except TemplateFailure as error:
            raise UserError(
                f"The chat template fails on a question and its answer ({error}). "
                "Set data.chat_template to one that works."
            ) from None
        end = control.search(chat.partition("ANSWER")[2])
        if end is None or "QUESTION" not in chat:
            raise UserError(
                "The chat template must write each message, and end an answer with a special "
                "token such as {{ eos_token }}. Set data.chat_template to one that does."
            )
        self.end_of_turn = end[0]
        self.written += chat + prompt

        system, tool = self.message("system", "SYSTEM"), self.message("tool", "RESULT")
        self.roles = {"user", "assistant"}
        if self._shows([system, question], "SYSTEM"):
            self.roles.add("system")
        if self._shows([question, answer, tool], "RESULT"):
            self.roles.add("tool")

    def message(self, role: str, text: str) -> Message:
        """Returns a text-only message, in the form that this template takes."""
        return _message(role, text if self.takes_strings else [{"type": "text", "text": text}])

    def writes_part(self, kind: str, placeholder: str) -> bool:
        """Returns whether a part such as `{type: image}` is rendered as this placeholder."""
        parts = [{"type": kind}, {"type": "text", "text": "QUESTION"}]
        return self._shows([_message("user", parts)], placeholder)

    def render(
        self, messages: list[Message], tools: list[Any] | None = None, *, prompt: bool = False
    ) -> str:
        """Renders the messages, with the generation prompt at the end if `prompt`."""
        # Imported late because it takes a second. It does not import torch.
        from transformers.utils.chat_template_utils import render_jinja_template

        variables: dict[str, Any] = self._named_tokens
        try:
            rendered: Any = render_jinja_template(
                [messages],
                tools=tools,
                chat_template=self.source,
                add_generation_prompt=prompt,
                **variables,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise TemplateFailure(str(error)) from None
        (text,), _ = rendered
        return text

    def _shows(self, messages: list[Message], text: str) -> bool:
        try:
            rendered = self.render(messages)
        except TemplateFailure:
            return False
        self.written += rendered
        return text in rendered


def _message(role: str, content: str | list[dict[str, str]]) -> Message:
    return {"role": role, "content": content}
