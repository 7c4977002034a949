"""Chat templates with the structure of the real models' own."""

import json
from dataclasses import dataclass, field

_TEMPLATE = """\
{{- start -}}
{%- for message in messages -%}
  {%- set opening, closing = turns.get(message.role, turn) -%}
  {{- opening.replace("{role}", message.role) -}}
  {%- if message.content is string -%}
    {{- message.content -}}
  {%- else -%}
    {%- for part in message.content -%}
      {{- part.text if part.type == "text" else placeholders[part.type] -}}
    {%- endfor -%}
  {%- endif -%}
  {{- closing -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- generation_prompt -}}{%- endif -%}
"""


@dataclass(frozen=True)
class Chat:
    """The form of a conversation.

    Attributes:
        turn: A message, with `{role}` and `{content}`. None if the model ships no template.
        turns: The same, for the roles that are written differently.
        start: What the template writes first.
        adds_bos: Whether the tokenizer puts `bos` in front of any text.
        adds_eos: Whether it puts `eos` after it.
        stops: The tokens besides `eos` that end an answer.
    """

    turn: str | None = None
    turns: dict = field(default_factory=dict)
    start: str = ""
    bos: str | None = "<s>"
    eos: str = "</s>"
    pad: str = "<pad>"
    adds_bos: bool = False
    adds_eos: bool = False
    stops: tuple = ()

    def template(self, image, video):
        """Returns the Jinja template, given how it writes an image and a video."""
        if self.turn is None:
            return None
        opening = self.turns.get("assistant", self.turn).split("{content}")[0]
        constants = {
            "start": self.start,
            "turn": self.turn.split("{content}"),
            "turns": {role: turn.split("{content}") for role, turn in self.turns.items()},
            "placeholders": {"image": image} | ({"video": video} if video else {}),
            "generation_prompt": opening.format(role="assistant").rstrip(" "),
        }
        lines = [f"{{%- set {name} = {json.dumps(value)} -%}}" for name, value in constants.items()]
        return "\n".join([*lines, _TEMPLATE])


NO_TEMPLATE = Chat(adds_bos=True)
NO_TEMPLATE_BERT = Chat(bos="[CLS]", eos="[SEP]", pad="[PAD]", adds_bos=True, adds_eos=True)
_CHATML_TURN = "<|im_start|>{role}\n{content}<|im_end|>\n"
CHATML = Chat(
    _CHATML_TURN, bos=None, eos="<|im_end|>", pad="<|endoftext|>", stops=("<|endoftext|>",)
)
LFM = Chat(
    _CHATML_TURN, start="<|startoftext|>", bos="<|startoftext|>", eos="<|im_end|>", adds_bos=True
)
# LLaVA 1.5's template ends an answer with a space, and no token.
VICUNA = Chat(
    "{content} ", {"user": "USER: {content} ", "assistant": "ASSISTANT: {content} "}, adds_bos=True
)
MISTRAL = Chat(
    "[INST]{content}[/INST]",
    {"system": "[SYSTEM_PROMPT]{content}[/SYSTEM_PROMPT]", "assistant": "{content}</s>"},
    start="<s>",
    adds_bos=True,
)
GEMMA = Chat(
    "<start_of_turn>{role}\n{content}<end_of_turn>\n",
    {"assistant": "<start_of_turn>model\n{content}<end_of_turn>\n"},
    start="<bos>",
    bos="<bos>",
    eos="<eos>",
    adds_bos=True,
    stops=("<end_of_turn>",),
)
GEMMA4 = Chat(
    "<|turn>{role}\n{content}<turn|>\n",
    {"assistant": "<|turn>model\n{content}<turn|>\n"},
    start="<bos>",
    bos="<bos>",
    eos="<eos>",
    stops=("<turn|>",),
)
LLAMA3 = Chat(
    "<|start_header_id|>{role}<|end_header_id|>\n\n{content}<|eot_id|>",
    start="<|begin_of_text|>",
    bos="<|begin_of_text|>",
    eos="<|eot_id|>",
    adds_bos=True,
)
LLAMA4 = Chat(
    "<|header_start|>{role}<|header_end|>\n\n{content}<|eot|>",
    start="<|begin_of_text|>",
    bos="<|begin_of_text|>",
    eos="<|eot|>",
    adds_bos=True,
)
# No token ends a turn: an answer stops at the next role's.
GLM = Chat(
    "<|{role}|>\n{content}",
    start="[gMASK]<sop>",
    bos=None,
    eos="<|endoftext|>",
    pad="<|endoftext|>",
    stops=("<|user|>",),
)
ERNIE = Chat(
    "{content}\n",
    {"user": "User: {content}\n", "assistant": "Assistant: {content}</s>"},
    start="<|begin_of_sentence|>",
)
KIMI = Chat(
    "<|im_system|>{role}<|im_middle|>{content}<|im_end|>",
    {
        "user": "<|im_user|>user<|im_middle|>{content}<|im_end|>",
        "assistant": "<|im_assistant|>assistant<|im_middle|>{content}<|im_end|>",
    },
    bos="[BOS]",
    eos="[EOS]",
    pad="[PAD]",
    stops=("<|im_end|>",),
)
COHERE = Chat(
    "<|START_OF_TURN_TOKEN|><|SYSTEM_TOKEN|>{content}<|END_OF_TURN_TOKEN|>",
    {
        "user": "<|START_OF_TURN_TOKEN|><|USER_TOKEN|>{content}<|END_OF_TURN_TOKEN|>",
        "assistant": "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>{content}<|END_OF_TURN_TOKEN|>",
    },
    start="<BOS_TOKEN>",
    bos="<BOS_TOKEN>",
    eos="<|END_OF_TURN_TOKEN|>",
    adds_bos=True,
)
DEEPSEEK = Chat(
    "{content}\n\n",
    {"user": "User: {content}\n\n", "assistant": "Assistant: {content}</s>"},
    adds_bos=True,
)
IDEFICS = Chat(
    "System: {content}<end_of_utterance>\n",
    {
        "user": "User: {content}<end_of_utterance>\n",
        "assistant": "Assistant: {content}<end_of_utterance>\n",
    },
    start="<s>",
    stops=("<end_of_utterance>",),
)
GRANITE = Chat(
    "<|start_of_role|>{role}<|end_of_role|>{content}<|end_of_text|>\n",
    bos="<|end_of_text|>",
    eos="<|end_of_text|>",
)
