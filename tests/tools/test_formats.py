"""Calls are parsed, and results written, as the families' published templates have them."""

import json

import numpy as np
import pytest
import transformers

from nemo_vlm.config.errors import UserError
from nemo_vlm.data.encoding.encoder import SampleEncoder
from nemo_vlm.data.encoding.template import with_tools
from nemo_vlm.data.encoding.tool_calls import CallParser
from nemo_vlm.data.media.decode import read_image
from nemo_vlm.tools.zoom import zoom
from tests.support.config import make_config
from tests.support.published import edit_json, tiny_checkpoint
from tests.support.samples import noise
from tests.support.tools import PUBLISHED, call, tool_checkpoint, turn_text

HERE = "tests.support.tools"


def label(text: str, box: list[int], sure: bool = False) -> str:
    """Labels a box.

    Args:
        text: The label.
        box: The box.
        sure: Whether it is certain.
    """


def undocumented(a: int):
    pass


def encoder_for(folder, family, *overrides, tools=f"[zoom,{__name__}.label]"):
    source = tool_checkpoint(family, folder / "source") if family else folder / "source"
    model = "model=auto", f"model.pretrained={source}"
    return SampleEncoder(make_config(folder, *model, f"generation.tools={tools}", *overrides))


def parse(encoder, text):
    tokenizer = encoder.tokenizer
    parser = CallParser(tokenizer, encoder.tools.schemas)
    return parser.parse(tokenizer.encode(text)[0], tokenizer.template.generation_prompt)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        *((family, ()) for family in ("qwen3_vl", "qwen3_5", "gemma4")),
        ("smolvlm", ("data.chat_template=with_tools",)),
    ],
)
def test_calls_are_read_back_with_their_types(tmp_path, family, overrides):
    encoder = encoder_for(tmp_path, family, *overrides)
    calls = [call("label", text="75001", box=[1, 2], sure=True), call("zoom", box=[0.5, 1, 2, 3])]
    text = turn_text(encoder.tokenizer.template, calls)
    assert parse(encoder, text)["tool_calls"] == calls
    answer = parse(encoder, turn_text(encoder.tokenizer.template, "It is red."))
    assert answer == {"role": "assistant", "content": "It is red."}


def test_a_call_inside_the_reasoning_is_not_run(tmp_path):
    encoder = encoder_for(tmp_path, "qwen3_5")
    written = "<tool_call>\n<function=zoom>\n</function>\n</tool_call>"
    message = parse(encoder, f"{written}</think>no<|im_end|>")
    assert (message["content"], message.get("tool_calls")) == ("no", None)


def test_calls_in_python_syntax_are_parsed_and_never_evaluated(tmp_path):
    template = f"data.chat_template={PUBLISHED / 'lfm2_2_5_vl.jinja'}"
    encoder = encoder_for(tmp_path, "qwen3_vl", template, tools=f"{__name__}.label")
    written = "<|tool_call_start|>[label(text={}, box=[1])]<|tool_call_end|><|im_end|>".format
    assert parse(encoder, written("'a'"))["tool_calls"] == [call("label", text="a", box=[1])]
    assert parse(encoder, written("str(1)")) is None


def test_a_checkpoints_own_response_template_is_used(tmp_path):
    file = tool_checkpoint("qwen3_vl", tmp_path / "source") / "chat_template.jinja"
    file.write_text(file.read_text().replace("tool_call>", "act>"))
    with pytest.raises(UserError, match="format that cannot be parsed"):
        parse(encoder_for(tmp_path, None), "")
    calls = {"open": "<act>", "close": "</act>", "content": "json", "repeats": True}
    calls["transform"] = {"type": "function", "function": "{content}"}
    response = {"start_anchor": "assistant", "fields": {"tool_calls": calls}}
    edit_json(file.with_name("tokenizer_config.json"), response_template=response)
    message = parse(encoder_for(tmp_path, None), '<act>{"name": "zoom"}</act><|im_end|>')
    assert message["tool_calls"] == [call("zoom")]


def test_gemmas_results_are_named_after_their_own_calls(tmp_path):
    encoder = encoder_for(tmp_path, "gemma4")
    reply = encoder.tool_results([("label", ("a",)), ("zoom", (noise(24, 24),))])
    text = encoder.tokenizer.decode(reply.tokens, control_tokens=True)
    assert text.startswith('response:label{value:<|"|>a<|"|>}<tool_response|><|tool_response>')
    assert "response:zoom{" in text and len(reply.vision_inputs) == 1


def test_with_tools_writes_what_qwens_own_template_does(tmp_path):
    """The tiny checkpoint's template has the turns of Qwen3-VL's, and no tools."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_checkpoint("qwen3_vl", tmp_path))
    result = [{"type": "image"}, {"type": "text", "text": "ok"}]
    messages = [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": "Wait.", "tool_calls": [call("a", é=1), call("b")]},
        {"role": "tool", "content": "one"},
        {"role": "tool", "content": result},
        {"role": "assistant", "content": "", "tool_calls": [call("a")]},
        {"role": "tool", "content": "two"},
    ]
    sources = (
        with_tools(with_tools(tokenizer.chat_template)),
        (PUBLISHED / "qwen3_vl.jinja").read_text(),
    )
    for system in [], [{"role": "system", "content": "Be brief."}]:
        for tools in None, [label]:
            ours, theirs = (
                tokenizer.apply_chat_template(
                    system + messages, tools, chat_template=source, tokenize=False
                )
                for source in sources
            )
            assert ours == theirs


@pytest.mark.parametrize(
    ("family", "template", "message"),
    [
        ("gemma4", "gemma4", "drops the images in a tool's result, and zoom may return one"),
        ("qwen2_5_vl", "qwen2_5_vl", "does not write tools"),
        ("smolvlm", "smolvlm", "does not write tools"),
    ],
)
def test_a_template_that_would_drop_a_result_is_an_error(tmp_path, family, template, message):
    file = PUBLISHED / f"{template}.jinja"
    with pytest.raises(UserError, match=message):
        encoder_for(tmp_path, family, f"data.chat_template={file}")
    if family == "gemma4":  # a tool that returns text is fine
        encoder_for(tmp_path, family, f"data.chat_template={file}", tools=f"{__name__}.label")
    (tmp_path / "source/chat_template.jinja").write_text(file.read_text())
    encoder = encoder_for(tmp_path, None, "data.chat_template=with_tools")
    assert encoder.tool_results([("zoom", (noise(56, 56),))]).vision_inputs
    CallParser(encoder.tokenizer, encoder.tools.schemas)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("objective=grpo objective.tools=zom", "There is no zom"),
        ("objective=grpo objective.tools=[zoom,zoom]", "Two tools are named zoom"),
        (f"objective=grpo objective.tools={HERE}.missing", "cannot be imported"),
        (f"objective=grpo objective.tools={HERE}.Tally", "is not a function"),
        (f"objective=grpo objective.tools={__name__}.undocumented", "has no docstring"),
        ("objective=grpo objective.environment=json.JSONDecoder", "needs a method reset"),
        (f"objective=grpo objective.environment={HERE}.look", "needs no arguments"),
        ("objective=grpo objective.max_tool_calling_iterations=2", "does nothing without"),
        ("objective=grpo objective.tools=zoom objective.tool_timeout=0", "must be above 0"),
        ("objective=grpo generation.tools=zoom", "Set objective.tools"),
        ("generation.tool_timeout=5", "does nothing without generation.tools"),
        ('generation.tools=zoom generation.json_schema={"type":"object"}', "no way to write"),
    ],
)
def test_a_mistake_in_the_settings_is_an_error(tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        SampleEncoder(make_config(tmp_path, *overrides.split()))


@pytest.mark.parametrize(
    ("family", "box"), [("qwen3_vl", [250, 500, 1200, 1000]), ("qwen2_5_vl", [28, 28, 112, 99])]
)
def test_zoom_crops_the_original_by_a_box_in_the_models_units(tmp_path, family, box):
    """Qwen2.5-VL counts in pixels of the image as it sees it, which here is 112 by 56."""
    settings = "data.max_pixels=6400", "data.chat_template=with_tools"
    rules, images = encoder_for(tmp_path, family, *settings).rules, [noise(8, 8), noise(400, 200)]
    expected = np.asarray(read_image(images[1]))[100:, 100:]
    assert np.array_equal(zoom(images, rules, box=box, image=1), expected)
    for bad in ("[1, 2, 3]", "[5, 5, 5, 9]", "[0, 0, NaN, 9]", '["0", 0, 9, 9]', "[-9, 0, -1, 9]"):
        with pytest.raises(ValueError, match="box must"):
            zoom(images, rules, box=json.loads(bad))
    with pytest.raises(ValueError, match="less than 2"):
        zoom(images, rules, box=box, image=-1)
