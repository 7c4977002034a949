"""JSON schemas and stop strings, checked with jsonschema and with transformers' generation."""

import json
from dataclasses import replace
from functools import partial

import jsonschema
import numpy as np
import pytest
import torch

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.files import read_config, write_config
from nemo_vlm.data.dataset import open_datasets
from nemo_vlm.data.encoding.tokenizer import Tokenizer, _byte_tokenizer
from nemo_vlm.generation.guides import SchemaGuide, StopGuide
from nemo_vlm.generation.reading import read_answer
from nemo_vlm.generation.session import Session
from nemo_vlm.generation.slots import Continuation
from nemo_vlm.models.registry import RULES
from tests.support import chat_templates
from tests.support.answers import GREEDY
from tests.support.config import make_config
from tests.support.layouts import examples_of, tiny_config
from tests.support.ranks import run_ranks
from tests.support.reference import Inputs, load_model

SCHEMA = {
    "type": "object",
    "properties": {
        "shop": {"type": "string", "maxLength": 4},
        "kind": {"enum": ["café", 'a "b"', None]},
        "items": {"type": "array", "items": {"$ref": "#/$defs/count"}, "maxItems": 2},
    },
    "required": ["shop", "items"],
    "additionalProperties": False,
    "$defs": {"count": {"type": "integer", "minimum": -5, "maximum": 120}},
}
ANY_OBJECT = '{"type": "object"}'
SLOT = np.array([1])


def _answer(all_settings, config):
    session = Session(config)
    dataset, _ = open_datasets(config, session.encoder)
    return [session.answer(dataset, settings)[0] for settings in all_settings]


def answers(config, *all_settings):
    first, *others = run_ranks(config, partial(_answer, all_settings))
    assert all(other == first for other in others)
    return first


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("smolvlm", "pp=2 data.global_batch_size=5"),
        *(
            pytest.param(family, layout, marks=pytest.mark.exhaustive)
            for family, layout in [
                ("qwen2_5_vl", "dp=2 pp=2 vpp=2 data.global_batch_size=9"),
                ("qwen3_vl", "tp=2 sp cp=2 data.global_batch_size=9"),
                ("qwen3_vl_moe", "dp=2 ep=2 data.global_batch_size=3"),
                ("smolvlm", "model.backend=transformers dp=2 data.global_batch_size=9"),
                ("qwen3_5", "data.global_batch_size=2"),
                ("gemma4_small", "pp=2"),
                ("perceiver", "data.global_batch_size=1"),
            ]
        ),
    ],
)
def test_a_random_model_follows_the_schema_alike_in_every_layout(tmp_path, family, layout):
    # At a lower temperature, some random models use up their tokens on whitespace.
    settings = replace(GREEDY, temperature=8.0, max_new_tokens=70, json_schema=json.dumps(SCHEMA))
    (parallel,) = answers(tiny_config(tmp_path, family, layout), settings)
    (alone,) = answers(tiny_config(tmp_path, family, "data.global_batch_size=9"), settings)
    assert [answer.prediction for answer in parallel] == [answer.prediction for answer in alone]
    finished = [pair for pair in zip(parallel, alone, strict=True) if not pair[0].cut_off]
    assert len({answer.prediction for answer, _ in finished}) >= 4
    for answer, expected in finished:
        jsonschema.validate(json.loads(answer.prediction), SCHEMA)
        assert "shop" in answer.field_confidence
        assert answer.field_confidence == pytest.approx(expected.field_confidence, abs=1e-4)
        assert answer.confidence == pytest.approx(expected.confidence, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_greedy_answers_in_half_precision_follow_the_schema_or_are_cut_off(tmp_path, precision):
    config = tiny_config(tmp_path, "qwen2_vl", f"trainer.precision={precision}")
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 1}
    settings = replace(GREEDY, max_new_tokens=140, json_schema=json.dumps(schema))
    whole, short = answers(config, settings, replace(settings, max_new_tokens=2))
    assert all(json.loads(a.prediction) in ([True], [False]) and not a.cut_off for a in whole)
    assert all(answer.cut_off for answer in short)


@pytest.mark.slow
def test_confidence_and_stop_strings_match_transformers(tmp_path):
    config = tiny_config(tmp_path, "qwen2_vl", "pp=2")
    model, inputs = load_model(config.model.pretrained), Inputs(config.model.pretrained)
    tokenizer, texts, confidences = inputs.tokenizer, [], []
    for example in examples_of("qwen2_vl"):
        output = model.generate(
            **inputs.prompt(example),
            **{"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True},
            do_sample=False,
        )
        confidences.append(min(logits.softmax(-1).max().item() for logits in output.logits))
        ids = output.sequences[0, -len(output.logits) :]
        texts.append(tokenizer.decode(ids, skip_special_tokens=True).strip())
    stop = next(
        pair for t in texts for i in range(2, len(t) - 3) if (pair := t[i : i + 2]).isalpha()
    )
    free, stopped = answers(config, GREEDY, replace(GREEDY, stop=("never", stop)))
    assert [answer.confidence for answer in free] == pytest.approx(confidences, abs=1e-4)
    assert [a.prediction for a in stopped] == [text.partition(stop)[0].strip() for text in texts]
    assert not any(a.cut_off for a, text in zip(stopped, texts, strict=True) if stop in text)


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    """Byte tokenizers with an added tag, by how their chat template lets the model reason."""
    data = make_config(tmp_path_factory.mktemp("config")).data
    plain = _byte_tokenizer(RULES["composed"], data, ())
    backend = plain._backend
    backend.add_tokens(["<loc_7>"])
    backend.add_special_tokens(chat_templates.GEMMA_TOKENS)
    templates = {
        "never": (plain.template.source, {}),
        "opened": (chat_templates.QWEN, {"enable_thinking": True}),
        "channel": (chat_templates.GEMMA, {"enable_thinking": True}),
    }
    return {
        name: Tokenizer(backend, source, {"bos_token": ""}, [], print, (), variables)
        for name, (source, variables) in templates.items()
    }


def follow(guide, tokenizer, text):
    """Returns how far the guide lets the model write `text`: "refused", "open" or "complete"."""
    guide.start(SLOT)
    tokens = tokenizer.encode(text)[0]
    for count, token in enumerate(tokens, start=1):
        logits = torch.zeros(1, len(tokenizer) + 70)
        guide.mask(logits, SLOT)
        assert isinstance(guide, StopGuide) or logits[0, len(tokenizer) :].isneginf().all()
        if logits[0, token].isneginf():
            return "refused"
        if guide.advance(SLOT, np.array([token]))[0]:
            return "complete" if count == len(tokens) else "early"
    return "open"


@pytest.mark.parametrize(
    ("template", "text", "outcome"),
    [
        ("never", ' {"a": 1}', "complete"),
        ("never", json.dumps({"é": ["😀 /", {"b": [1.5e-9]}]}, indent=4), "complete"),
        ("never", '{"box": "<loc_7>"}', "complete"),
        ("never", '{"a": "<|im_end|>', "refused"),
        ("never", '{"a": "<think>', "refused"),
        ("never", '{"a": 1<|im_end|>', "refused"),
        ("never", "{" + " " * 90, "refused"),
        ("never", "```json", "refused"),
        ("never", "<think>", "refused"),
        ("opened", 'Hm, {x} <b>.\n</think>\n\n{"a": 1}', "complete"),
        ("opened", '{"a": 1}', "open"),
        ("opened", "Hm<|im_end|>", "refused"),
        ("opened", "Hm</think>So", "refused"),
        ("channel", '<|channel>thought\nHm.<channel|>{"a": 1}', "complete"),
        ("channel", '{"a": 1}', "complete"),
        ("channel", "Hm", "refused"),
    ],
)
def test_a_schema_allows_json_as_models_write_it(tokenizers, template, text, outcome):
    tokenizer = tokenizers[template]
    assert follow(SchemaGuide(ANY_OBJECT, tokenizer), tokenizer, text) == outcome


@pytest.mark.parametrize(
    "schema",
    [
        SCHEMA,
        {"type": "string", "minLength": 2, "maxLength": 3},
        {"type": "string", "pattern": r"^\d{2}-[A-Zé]\\$"},
        {"type": "string", "format": "date"},
        {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
        {"anyOf": [{"const": 1}, {"const": 12}, {"type": "array", "items": {"$ref": "#"}}]},
    ],
)
def test_random_walks_through_the_mask_end_in_valid_json(tokenizers, schema):
    tokenizer, random = tokenizers["never"], torch.Generator().manual_seed(0)
    guide, slots = SchemaGuide(json.dumps(schema), tokenizer), np.arange(60)
    bias = torch.zeros(len(tokenizer))
    bias[tokenizer.encode('\\u"d')[0]] = 2  # to reach escapes, surrogates among them
    guide.start(slots)
    written = {slot: [] for slot in slots}
    for _ in range(100):
        logits = torch.randn(len(slots), len(tokenizer), generator=random) + bias
        guide.mask(logits, slots)
        for slot, token in zip(slots, tokens := logits.argmax(-1).numpy(), strict=True):
            written[slot].append(token)
        if not len(slots := slots[~guide.advance(slots, tokens)]):
            break
    assert len(slots) < 30
    for slot in written.keys() - set(slots):
        value = json.loads(tokenizer.decode_answer(written[slot]))
        jsonschema.validate(value, schema)
        json.dumps(value, ensure_ascii=False).encode()  # fails for half a surrogate pair


@pytest.mark.parametrize(
    ("template", "text", "prediction"),
    [
        ("never", "\n\nOne\n", "One"),
        ("never", "二つ。", "二つ"),
        ("never", "a END b END.", "a END b"),
        ("opened", "a\nb\n</think>\n\nOne\n", "<think>\na\nb\n</think>\n\nOne"),
        ("channel", "<|channel>thought\na\n<channel|>One\n", "<think>\na\n</think>\n\nOne"),
    ],
)
def test_a_stop_string_ends_the_answer_and_not_its_reasoning(
    tokenizers, template, text, prediction
):
    tokenizer, stops = tokenizers[template], ("\n", "。", "END.")
    assert follow(StopGuide(stops, tokenizer), tokenizer, text) == "complete"
    continuation = Continuation(0, 0, tokenizer.encode(text)[0].tolist(), None, completed=True)
    answer = read_answer(continuation, tokenizer, replace(GREEDY, stop=stops))
    assert (answer.prediction, answer.cut_off) == (prediction, False)


def test_a_field_has_the_confidence_of_its_least_likely_token(tokenizers):
    tokenizer = tokenizers["opened"]
    pieces = [
        *(("{?}</think>", 0.01), ('\n```json\n{"é\\"": ', 0.2), ('"二', 0.9), ("😀", 0.5)),
        *((']"', 0.9), (', "items": [{"n": ', 0.2), ("12", 0.8), ("}", 0.7), (", {}, ", 0.2)),
        *(("null", 0.6), ("]}\n```", 0.2)),
    ]
    pairs = [(int(token), p) for text, p in pieces for token in tokenizer.encode(text)[0]]
    tokens, probabilities = map(list, zip(*pairs, strict=True))
    continuation = Continuation(0, 0, tokens, 1, probabilities=[*probabilities, 0.1])
    answer = read_answer(continuation, tokenizer, GREEDY)
    assert answer.field_confidence == {
        'é"': 0.5,
        "items[0].n": 0.7,
        "items[1]": 0.2,
        "items[2]": 0.6,
    }
    assert answer.confidence == 0.1  # the stop token counts, and the reasoning does not


def test_a_schema_is_read_from_text_a_file_or_yaml_and_stored_as_text(tmp_path):
    schema = SCHEMA | {"description": "${cost} \\ ???"}
    (tmp_path / "schema.json").write_text(json.dumps(schema), encoding="utf-16")
    (tmp_path / "recipe.yaml").write_text(f"generation:\n  json_schema: {json.dumps(SCHEMA)}")
    for override, expected in [
        (f"generation.json_schema={json.dumps(schema)}", schema),
        (f"generation.json_schema={tmp_path / 'schema.json'}", schema),
        (f"experiment={tmp_path / 'recipe.yaml'}", SCHEMA),
    ]:
        write_config(make_config(tmp_path, override), tmp_path / "config.yaml")
        stored = json.loads(read_config(tmp_path / "config.yaml").generation.json_schema)
        assert json.dumps(stored) == json.dumps(expected)  # the order of properties matters


@pytest.mark.parametrize(
    ("value", "stops"),
    [("Q: a, b", ("Q: a, b",)), ("[END,###]", ("END", "###")), ('["\\n", ","]', ("\n", ","))],
)
def test_stop_strings_are_read_as_typed_or_as_json(tmp_path, value, stops):
    assert make_config(tmp_path, f"generation.stop={value}").generation.stop == stops


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["json_schema=missing.json"], "neither a JSON object nor a file"),
        (["json_schema={type: object}"], "not valid JSON"),
        (['json_schema={"total": "12.50"}'], 'has no "type"'),
        (['json_schema={"type": "array", "uniqueItems": true}'], "enforced: .*uniqueItems"),
        (['json_schema={"$ref": "other.json"}'], "enforced: .*other.json"),
        ([f"json_schema={ANY_OBJECT}", "stop=END"], "Set only one"),
        (["stop=\\n"], "Write it as JSON"),
        (["stop="], "empty string"),
    ],
)
def test_a_schema_or_stop_that_cannot_work_is_a_config_error(tmp_path, overrides, message):
    with pytest.raises(UserError, match=message) as error:
        make_config(tmp_path, *(f"generation.{override}" for override in overrides))
    assert len(str(error.value)) < 450
