"""Models put together from a vision encoder's checkpoint and a decoder's."""

import shutil

import pytest
import torch
import transformers
from PIL import Image
from torch import nn

from nemo_vlm.config.errors import UserError
from tests.support.commands import run_command
from tests.support.config import make_config
from tests.support.published import VOCAB_SIZE, tiny_checkpoint
from tests.support.reference import (
    Example,
    assert_identical,
    read_tensors,
    train,
    write_examples,
    write_records,
)

pytestmark = pytest.mark.slow
NO_UPDATE = ("optim.lr=1e-20", "trainer.max_steps=1")


class RowPooler(nn.Module):
    """A user-defined connector that makes one token of each row of patches."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.project = nn.Linear(inputs, outputs)
        self.register_buffer("order", torch.randperm(outputs))

    def forward(self, features, grids):
        views = zip(features.split(grids.prod(dim=1).tolist()), grids.tolist(), strict=True)
        rows = [view.unflatten(0, (-1, columns)).mean(dim=1) for view, (_, _, columns) in views]
        return self.project(torch.cat(rows))[:, self.order]


def composed(folder, vision, decoder, **decoder_changes):
    return (
        f"model.vision.pretrained={tiny_checkpoint(vision, folder / 'vision')}",
        f"model.decoder.pretrained={tiny_checkpoint(decoder, folder / 'text', **decoder_changes)}",
    )


def one_example(folder):
    examples, _ = write_examples(folder, "composed")
    example = Example(examples[0].turns)
    return example, write_records([example], folder / "one.jsonl")


def reference_loss(folder, example, visual):
    """Returns transformers' decoder's loss with `visual`, `[tokens, width]`, as the image."""
    decoder = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    (_, (_, question)), (_, (answer,)) = example.turns
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": f"@{question}"}], tokenize=False, add_generation_prompt=True
    )
    before, after, reply = (
        torch.tensor(tokenizer.encode(text)) for text in (*prompt.split("@"), f"{answer}<|im_end|>")
    )
    embed = decoder.get_input_embeddings()
    inputs = torch.cat([embed(before), visual, embed(after), embed(reply)])
    logits = decoder(inputs_embeds=inputs[None]).logits[0]
    return nn.functional.cross_entropy(logits[-len(reply) - 1 : -1], reply).item()


def siglip_features(folder, example):
    processor = transformers.SiglipImageProcessorPil.from_pretrained(folder)
    pixels = processor(Image.open(example.images[0]), return_tensors="pt")
    return transformers.SiglipModel.from_pretrained(folder).vision_model(**pixels)[0][0]


def inside(tensors, prefix):
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("decoder", "changes"),
    [("qwen3", WINDOWS), pytest.param("qwen2", {}, marks=pytest.mark.exhaustive)],
)
def test_composed_parts_match_transformers(tmp_path, decoder, changes):
    example, data = one_example(tmp_path / "data")
    parts = composed(tmp_path, "siglip", decoder, **changes)
    model = ("model=composed", "model/connector=mlp", *parts)
    [(loss, _)] = train(tmp_path / "run", *model, f"data.train={data}", *NO_UPDATE)

    mlp = nn.ModuleDict({"1": nn.Linear(32, 64), "2": nn.Linear(64, 64)})
    mlp.load_state_dict(inside(read_tensors(tmp_path / "run/hf"), "multi_modal_projector.linear_"))
    visual = mlp["2"](nn.functional.gelu(mlp["1"](siglip_features(tmp_path / "vision", example))))
    assert loss == pytest.approx(reference_loss(tmp_path / "text", example, visual), rel=1e-5)


@pytest.mark.exhaustive
def test_a_custom_connector_trains_exports_and_must_be_named_again_to_load(tmp_path):
    example, data = one_example(tmp_path / "data")
    tokens = len(
        transformers.AutoTokenizer.from_pretrained(tiny_checkpoint("llama", tmp_path / "t"))
    )
    assert tokens < VOCAB_SIZE
    # With no spare row in the table for the image token that the tokenizer gains.
    parts = composed(tmp_path, "siglip", "llama", vocab_size=tokens)
    target = f"model.connector._target_={__name__}.RowPooler"
    custom = (
        "model/connector=custom",
        target,
        "model.connector.inputs=32",
        "model.connector.outputs=64",
    )
    history = train(tmp_path / "first", "model=composed", *parts, *custom, f"data.train={data}",
                    "model.freeze=[vision,decoder]", "optim.lr=1e-2")  # fmt: skip
    assert history[-1][0] < history[0][0]

    connector, export = RowPooler(32, 64), tmp_path / "first/hf"
    connector.load_state_dict(inside(read_tensors(export), "connector.module."))
    visual = connector(siglip_features(tmp_path / "vision", example), torch.tensor([[1, 4, 4]]))
    expected = reference_loss(tmp_path / "text", example, visual)
    for folder in ("vision", "text"):
        shutil.rmtree(tmp_path / folder)

    for trained in (export, tmp_path / "first"):
        with pytest.raises(UserError, match="RowPooler"):
            make_config(tmp_path, "model=auto", f"model.pretrained={trained}")
    again = ("model=auto", f"model.pretrained={export}", target, f"data.train={data}")
    [(loss, _)] = train(tmp_path / "second", *again, *NO_UPDATE)
    assert loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.exhaustive
def test_the_two_stage_recipe_on_a_qwen_vision_encoder(tmp_path):
    _, data = write_examples(tmp_path / "data", "qwen2_5_vl")
    parts = composed(tmp_path, "qwen2_5_vl", "qwen2")
    small = ("model.connector.hidden_size=32", "model.connector.hidden_steps=4")
    rest = (f"data.train={data}", "trainer.max_steps=2")
    train(tmp_path / "one", "experiment=composed_connector", *parts, *small, *rest)
    first = read_tensors(tmp_path / "one/hf")
    published = read_tensors(tmp_path / "vision") | read_tensors(tmp_path / "text")
    names = {
        "model.vision_tower.blocks.3.mlp.gate_proj.bias": "visual.blocks.3.mlp.gate_proj.bias",
        "lm_head.weight": "lm_head.weight",
    }
    assert_identical({n: first[n] for n in names}, {n: published[names[n]] for n in names})
    for folder in ("vision", "text"):
        shutil.rmtree(tmp_path / folder)

    train(tmp_path / "two", "experiment=composed_full", f"model.pretrained={tmp_path}/one", *rest)
    assert (
        run_command("export", f"model.pretrained={tmp_path}/two", f"out={tmp_path}/out").code == 0
    )
    second = read_tensors(tmp_path / "out")
    for name in (*names, "model.multi_modal_projector.latents"):
        assert 0 < (second[name] - first[name]).abs().max() < 0.02, name
