"""A composed model's export, loaded by transformers and again by nemo-vlm."""

import base64
import json
import shlex
import sys

import pytest
import torch
import transformers
from tokenizers import Tokenizer, processors
from transformers import dynamic_module_utils

from nemo_vlm.checkpoint.hf.export import export
from nemo_vlm.checkpoint.hf.load import open_pretrained
from nemo_vlm.checkpoint.hf.serving import server_commands
from nemo_vlm.checkpoint.hf.weights import CheckpointWeights
from nemo_vlm.checkpoint.pretrained.settings import run_settings
from nemo_vlm.data.encoding.tokenizer import load_tokenizer
from tests.support.commands import run_command
from tests.support.config import make_config
from tests.support.encoders import ENCODERS, tiny_encoder
from tests.support.published import tiny_checkpoint
from tests.support.reference import (
    assert_identical,
    load_model,
    read_tensors,
    train,
    write_examples,
    write_records,
)
from tests.support.serving import serving

pytestmark = pytest.mark.slow

# As SmolLM2's, it fails on a message whose content is a list.
TEXT_TEMPLATE = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' + turn.content"
    " + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
PERCEIVER = "connector.hidden_size=24 connector.hidden_steps=5 connector.num_attention_heads=4"
EVERY_OPTION = (
    f"{PERCEIVER} connector.num_query_groups=2 connector.kv_channels=10 connector.headscale=true "
    "connector.transformer_block_type=normformer connector.activation=geglu "
    "connector.qk_layernorm=true connector.num_self_attention_per_cross_attention=2"
)
OTHER_OPTIONS = (
    f"{PERCEIVER} connector.transformer_block_type=post_ln connector.normalization=RMSNorm "
    "connector.bias=false connector.normalize_attention_scores=false connector.activation=swiglu"
)
SANDWICH = f"{PERCEIVER} connector.transformer_block_type=sandwich"
PENULTIMATE = "vision.num_layers=3 vision.final_norm=false"


@pytest.fixture(autouse=True)
def _private_code_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def text_model(kind, folder):
    """Saves a decoder. The Llama has no spare row for `<image>`, and its tokenizer adds a BOS."""
    if kind != "llama":
        return tiny_checkpoint(kind, folder)
    tokens = len(transformers.AutoTokenizer.from_pretrained(tiny_checkpoint(kind, folder)))
    tiny_checkpoint(kind, folder, vocab_size=tokens)
    (folder / "chat_template.jinja").write_text(TEXT_TEMPLATE)
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    bos = "<|endoftext|>"
    backend.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 0)])
    backend.save(str(folder / "tokenizer.json"))
    return folder


def parts(folder, vision, connector, decoder, settings=""):
    overrides = [f"model.{setting}" for setting in settings.split()]
    if not vision:
        return ["model=perceiver_tiny", *overrides]
    encoder = tiny_encoder(vision) if vision in ENCODERS else tiny_checkpoint(vision, folder / "v")
    return [
        *("model=composed", f"model/connector={connector}", f"model.vision.pretrained={encoder}"),
        f"model.decoder.pretrained={text_model(decoder, folder / 'text')}",
        *overrides,
    ]


def trained_and_exported(folder, *overrides):
    """Trains for two steps and exports. Returns the examples, and step 3's loss and norm."""
    examples = [write_examples(folder / "data", "composed")[0][index] for index in (0, 1, 2)]
    data = write_records(examples, folder / "three.jsonl")
    saving = "checkpoint.every_n_steps=2", "checkpoint.keep_last=2", "checkpoint.export=false"
    history = train(folder / "run", f"data.train={data}", "optim.lr=1e-2", *saving, *overrides)
    export(folder / "run/checkpoints/step-2", folder / "out")
    return examples, history[-1]


def messages_of(example):
    def described(part):
        is_text = isinstance(part, str)
        return {"type": "text", "text": part} if is_text else {"type": "image", "path": str(part)}

    return [{"role": role, "content": [*map(described, each)]} for role, each in example.turns]


def prepared(processor, conversations, **options):
    return processor.apply_chat_template(
        conversations, tokenize=True, return_dict=True, return_tensors="pt", **options
    )


def batch_loss(model, processor, examples, vocab_size):
    """Returns the mean loss of the answers, which are run as one padded batch."""
    conversations = list(map(messages_of, examples))
    inputs = prepared(processor, conversations, processor_kwargs={"padding": True})
    labels = torch.full_like(inputs["input_ids"], -100)
    for row, messages in enumerate(conversations):
        start = prepared(processor, messages[:-1], add_generation_prompt=True)["input_ids"].shape[1]
        stop = inputs["attention_mask"][row].sum() - 1  # a newline follows the end of the turn
        labels[row, start:stop] = inputs["input_ids"][row, start:stop]
    logits = model(**inputs).logits[:, :-1, :vocab_size]
    return torch.nn.functional.cross_entropy(logits.mT, labels[:, 1:])


def case(*values, in_ci=False):
    name = "-".join(map(str, values[:4]))
    return pytest.param(*values, marks=() if in_ci else pytest.mark.exhaustive, id=name)


@pytest.mark.parametrize(
    ("kind", "vision", "connector", "decoder", "settings"),
    [
        case("remote", "dinov2_registers", "perceiver", "llama", EVERY_OPTION, in_ci=True),
        case("llava", "siglip2", "mlp", "llama", "", in_ci=True),
        case("remote", "naflex", "merger", "qwen3", "vision.spatial_merge_size=2", in_ci=True),
        case("llava", "clip", "mlp", "qwen2", PENULTIMATE),
        case("llava", "clip_vision", "mlp", "llama", "add_tokens=[Compare]"),
        case("llava", "vit", "mlp", "qwen3", ""),
        case("llava", "dinov2", "mlp", "llama", PENULTIMATE),
        case("remote", "dinov2", "mlp", "qwen2", ""),
        case("remote", "naflex", "perceiver", "qwen2", OTHER_OPTIONS),
        case("remote", "clip", "pixel_shuffle", "llama", "vision.image_size=48"),
        case("remote", "vit", "mlp", "llama", f"connector.ffn_hidden_size=20 {PENULTIMATE}"),
        case("remote", "smolvlm", "perceiver", "qwen3", SANDWICH),
        case("remote", "qwen2_vl", "mlp", "qwen2", ""),
        case("remote", "qwen2_5_vl", "pixel_shuffle", "qwen2", ""),
        case("remote", "qwen3_vl", "perceiver", "qwen3", PERCEIVER),
        case("remote", None, "perceiver_tiny", None, ""),
    ],
)
def test_transformers_computes_what_training_did(
    tmp_path, kind, vision, connector, decoder, settings
):
    overrides = parts(tmp_path, vision, connector, decoder, settings)
    examples, (loss, gradient_norm) = trained_and_exported(tmp_path, *overrides)
    out, is_remote = tmp_path / "out", kind == "remote"
    model = load_model(out, trust_remote_code=is_remote)
    processor = transformers.AutoProcessor.from_pretrained(out, trust_remote_code=is_remote)
    assert (type(model) is transformers.LlavaForConditionalGeneration) != is_remote
    assert any(out.glob("*.py")) == is_remote

    trained = CheckpointWeights(tmp_path / "run/checkpoints/step-2")
    computed = batch_loss(model, processor, examples, trained.config.model.decoder.vocab_size)
    computed.backward()
    assert computed.item() == pytest.approx(loss, rel=1e-5)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf)
    assert norm.item() == pytest.approx(gradient_norm, rel=1e-4)

    for file in out.glob("*.py"):
        assert set(dynamic_module_utils.get_imports(file)) - sys.stdlib_module_names <= {
            *("torch", "transformers")
        }
        file.write_text("raise SystemExit('nemo-vlm ran the code of an export')")
    config = make_config(tmp_path, "model=auto", f"model.pretrained={out}")
    assert config.model.family == "composed"
    assert run_settings(config)["model"] == run_settings(trained.config)["model"]
    tokenizer = load_tokenizer(config.model, config.data)
    assert "joined" not in tokenizer.template.source
    reader = open_pretrained(config.model)["connector"]
    assert_identical(*({n: each.read(n) for n in trained.shapes} for each in (reader, trained)))


@pytest.mark.exhaustive
def test_a_lora_run_answers_alike_in_both_programs_and_after_another_export(tmp_path):
    model = parts(tmp_path, "dinov2", "perceiver", "llama", PERCEIVER)
    lora = "peft=lora", "peft.parts=[vision,decoder]", "peft.train_in_full=[connector]"
    examples, _ = trained_and_exported(tmp_path, *model, *lora, "data.system=Be brief.")
    first, out = tmp_path / "out", tmp_path / "again"
    result = run_command("export", f"model.pretrained={first}", f"out={out}")
    assert "trust_remote_code=True" in result.out and " serve " not in result.out, result.err
    assert_identical(read_tensors(out), read_tensors(first))

    shipped = load_model(out, trust_remote_code=True)
    processor = transformers.AutoProcessor.from_pretrained(out, trust_remote_code=True)
    inputs = prepared(processor, messages_of(examples[0])[:1], add_generation_prompt=True)
    ids = shipped.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
    shipped.save_pretrained(saved := tmp_path / "saved")
    processor.save_pretrained(saved)
    image, question = examples[0].turns[0][1]
    for source in (tmp_path / "run/checkpoints/step-2", saved):
        ask = f"model.pretrained={source}", f"image={image}", f"prompt={question}"
        result = run_command(
            "generate", *ask, "generation.max_new_tokens=8", "data.system=Be brief."
        )
        assert result.out.strip() == processor.decode(ids, skip_special_tokens=True).strip()
        assert result.out.strip(), result.err


@pytest.mark.exhaustive
def test_the_printed_command_serves_a_llava(tmp_path):
    import openai

    model = parts(tmp_path, "siglip2", "mlp", "llama")
    examples, _ = trained_and_exported(tmp_path, *model)
    image, question = examples[0].turns[0][1]
    config = make_config(tmp_path, "model=auto", f"model.pretrained={tmp_path}/out")
    advice = server_commands("out", tmp_path / "out", config.model, config.data)
    url = f"data:image/png;base64,{base64.b64encode(image.read_bytes()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    with serving(shlex.split(advice.splitlines()[1]), tmp_path) as address:
        served = openai.OpenAI(base_url=address, api_key="none").chat.completions.create(
            model="out", messages=[{"role": "user", "content": content}], max_tokens=6
        )
    ask = f"model.pretrained={tmp_path}/out", f"image={image}", f"prompt={question}"
    ours = run_command("generate", *ask, "generation.max_new_tokens=6").out.strip()
    assert ours and served.choices[0].message.content.strip() == ours


@pytest.mark.exhaustive
@pytest.mark.parametrize(("settings", "servers"), [("", 1), ("vision.final_norm=false", 3)])
def test_a_llava_gets_commands_only_for_servers_that_compute_it(tmp_path, settings, servers):
    trained_and_exported(tmp_path, *parts(tmp_path, "siglip2", "mlp", "qwen2", settings))
    config = make_config(tmp_path, "model=auto", f"model.pretrained={tmp_path}/out")
    advice = server_commands("m", tmp_path / "out", config.model, config.data)
    assert advice.count(" --dtype float32") == servers and "trust" not in advice


@pytest.mark.exhaustive
def test_a_part_that_transformers_cannot_express_is_exported_in_our_format(tmp_path, caplog):
    overrides = parts(tmp_path, "qwen3_vl", "merger", "qwen3")  # with DeepStack
    trained_and_exported(tmp_path, *overrides)
    stored = json.loads((tmp_path / "out/config.json").read_text())
    assert stored["model_type"] == "nemo_vlm_composed"
    assert "cannot express this vision encoder" in caplog.text
    assert "connector.deepstack.0.norm.weight" in read_tensors(tmp_path / "out")
