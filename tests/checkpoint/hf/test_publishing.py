"""Tests the server commands that an export prints, and uploads to the Hub."""

import json
from itertools import pairwise
from pathlib import Path

import markdown_it
import pytest
import torch
import yaml
from huggingface_hub import ModelCard, snapshot_download
from transformers import AutoTokenizer

from nemo_vlm.checkpoint.hf import model_card as model_cards
from nemo_vlm.checkpoint.hf.serving import server_commands
from tests.checkpoint.hf.test_serving import exported_assets
from tests.support.commands import read_metrics, run_command
from tests.support.hub import local_hub
from tests.support.processors import blank_clip, qwen_processor
from tests.support.published import tiny_checkpoint
from tests.support.reference import read_tensors, train
from tests.support.runs import exhaustive_case, write_data
from tests.support.samples import as_messages, chat, noise, opened, unread_video
from tests.support.serving import printed_commands

SYSTEM = "Be 'brief'.\n```\n# <script>$(x)</script> ${y}"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with local_hub(monkeypatch, tmp_path / "hub-cache") as hub:
        yield hub


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A LoRA run whose base and training data are on the Hub."""
    folder = tmp_path_factory.mktemp("published")
    write_data(folder / "data")
    with pytest.MonkeyPatch.context() as patch, local_hub(patch, folder / "hub-cache") as hub:
        hub.add("maker/base", tiny_checkpoint("smolvlm", folder / "base"), kind="models")
        (folder / "commit").write_text(hub.add("maker/set", folder / "data"))
        result = run_command(
            "train",
            *("model=auto", "model.pretrained=maker/base", "peft=lora", "optim.lr=3e-3"),
            *("data.train=hf://maker/set", f"data.val={folder / 'data/val.jsonl'}"),
            *(f"data.system={SYSTEM}", "data.num_workers=0", "trainer.max_steps=2", "logger=none"),
            *("trainer.val_check_interval=1", "checkpoint.every_n_steps=1"),
            f"run_dir={folder / 'run'}",
        )
    assert result.code == 0, result.err
    return folder / "run"


def push(run, *overrides):
    return run_command("export", f"model.pretrained={run}", "push_to_hub=me/mine", *overrides)


@pytest.mark.slow
def test_an_upload_is_private_and_has_a_card(hub, run, tmp_path):
    result = push(run, f"cache_dir={tmp_path / 'cache'}")
    assert result.code == 0, result.err
    assert hub.repositories["models", "me/mine"].private
    assert printed_commands(result.out)["vllm"][:3] == ["vllm", "serve", "me/mine"]
    assert list((tmp_path / "cache").iterdir()) == []
    folder = Path(snapshot_download("me/mine"))
    torch.testing.assert_close(read_tensors(folder), read_tensors(run / "hf"), rtol=0, atol=0)
    assert not any(str(run.parent).encode() in file.read_bytes() for file in folder.iterdir())

    card = ModelCard.load(folder / "README.md")
    assert (card.data.base_model, card.data.datasets) == (["maker/base"], ["maker/set"])
    blocks = markdown_it.MarkdownIt().parse(card.text)
    assert "<script>" not in markdown_it.MarkdownIt().render(card.text)
    base, data, settings, scores = (yaml.safe_load(b.content) for b in blocks if b.info == "yaml")
    commit = (run.parent / "commit").read_text()
    assert base == ["maker/base"]
    assert data == {"train": [f"hf://maker/set@{commit}"], "val": ["val.jsonl"]}
    assert (settings["steps"], settings["optim"]["lr"]) == (2, 3e-3)
    assert (settings["data"]["system"], settings["peft"]["rank"]) == (SYSTEM, 16)
    assert scores["loss"] == pytest.approx(read_metrics(run)[1]["val/loss"], abs=5e-5)

    # An earlier step's adapter replaces it, with that step's scores, and other files stay.
    repository = hub.repositories["models", "me/mine"]
    repository.commit(repository.files | {"notes.txt": b"mine"})
    result = push(run / "checkpoints/step-1", "merge=false", f"out={tmp_path / 'out'}")
    assert result.code == 0, result.err
    kept = {file.name for file in (tmp_path / "out").iterdir()}
    assert set(repository.files) == kept | {"README.md", "notes.txt", ".gitattributes"}
    assert f"loss: {round(read_metrics(run)[0]['val/loss'], 4)}\n" in str(
        repository.files["README.md"], "utf-8"
    )


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native", exhaustive_case("transformers")])
def test_an_adapter_with_new_tokens_exports_after_its_base_left_the_hub(tmp_path, backend):
    write_data(tmp_path / "data")
    tokens = [f"<loc_{number}>" for number in range(82)]  # more than the model's spare rows
    with pytest.MonkeyPatch.context() as patch, local_hub(patch, tmp_path / "first-cache") as hub:
        hub.add("maker/base", tiny_checkpoint("smolvlm", tmp_path / "base"), kind="models")
        trained = run_command(
            "train",
            *("model=auto", "model.pretrained=maker/base", f"model.backend={backend}", "peft=lora"),
            *(f"model.add_tokens=[{','.join(tokens)}]", f"data.train={tmp_path}/data/train.jsonl"),
            *("data.num_workers=0", "trainer.max_steps=1", "checkpoint.export=false"),
            *("logger=none", f"run_dir={tmp_path / 'run'}"),
        )
    assert trained.code == 0, trained.err
    with pytest.MonkeyPatch.context() as patch, local_hub(patch, tmp_path / "second-cache"):
        out = tmp_path / "adapter"
        result = run_command(
            "export", f"model.pretrained={tmp_path}/run", f"out={out}", "merge=false"
        )
    assert result.code == 0, result.err
    size = len(AutoTokenizer.from_pretrained(out))
    assert f"from_pretrained('maker/base')\n  base.resize_token_embeddings({size})" in result.out


def test_user_text_cannot_close_a_code_block_in_the_card():
    names = ["a\n```\n<script>.csv"]
    (block,) = markdown_it.MarkdownIt().parse(model_cards._yaml(names))
    assert yaml.safe_load(block.content) == names


@pytest.mark.slow
def test_nothing_is_uploaded_by_mistake(hub, run, tmp_path):
    def error_message(*overrides, source=run):
        before = {name: len(repository.commits) for name, repository in hub.repositories.items()}
        result = push(source, *overrides)
        assert result.code == 1 and len(result.err.splitlines()) == 1, result.err
        assert before == {
            name: len(repository.commits) for name, repository in hub.repositories.items()
        }
        return result.err

    assert "Write push_to_hub=org/name" in error_message("push_to_hub=mine")
    assert "private does nothing" in error_message("push_to_hub=null", "out=here", "private=false")
    hub.may_write = False
    assert "hf auth login" in error_message(f"out={tmp_path / 'out'}")
    assert not (tmp_path / "out").exists()
    hub.may_write = True
    assert push(run, "private=false").code == 0
    assert not hub.repositories["models", "me/mine"].private
    assert "is public. Add private=false" in error_message()

    data = f"data.train={run.parent / 'data/train.jsonl'}"
    model = "model=auto", f"model.pretrained={run.parent / 'base'}", "peft=lora"
    train(tmp_path / "local", *model, data, "trainer.max_steps=1", "checkpoint.export=false")
    assert "not on the Hub" in error_message(
        "merge=false", "private=false", source=tmp_path / "local"
    )


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_the_printed_commands_include_the_run_limits(tmp_path, family):
    budgets = "data.fps=1", "data.max_frames=12", "data.seq_length=1000"
    source = tiny_checkpoint(family, tmp_path / "m", dtype="bfloat16")
    config, encoder, assets = exported_assets(tmp_path, source, *budgets)
    commands = printed_commands(server_commands("my 'model'", assets, config.model, config.data))
    flags = {name: dict(pairwise(words)) for name, words in commands.items()}
    assert [flags[name]["--dtype"] for name in flags] == ["bfloat16"] * 3
    assert flags["vllm"]["serve"] == flags["sglang"]["--model-path"] == "my 'model'"
    assert flags["vllm"]["--max-model-len"] == flags["sglang"]["--context-length"] == "1000"
    assert json.loads(flags["vllm"]["--media-io-kwargs"]) == {"video": {"fps": 1, "max_frames": 12}}

    # transformers' server, as far as its processor: it asks for 32 frames unless it is told.
    told = json.loads(flags["transformers"]["--chat-template-kwargs"])
    conversation = chat((video := unread_video(112, 84, 200, 25), "What?"))
    clip = blank_clip(video)
    messages = as_messages(conversation)
    messages[0]["content"][0]["video"] = clip["videos"][0]
    with qwen_processor(assets, family) as processor:
        hf_tokens = processor.apply_chat_template(
            messages,
            **{"add_generation_prompt": True, "tokenize": True, "num_frames": 32} | told,
            video_metadata=clip["video_metadata"],
        )
        still = chat((image := noise(90, 60), "What?"))
        messages = as_messages(still)
        messages[0]["content"][0]["image"] = opened(image.file)
        (plain,) = processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, **told
        )
    assert list(plain) == encoder.prompt(still).tokens.tolist()
    assert list(hf_tokens[0]) == encoder.prompt(conversation).tokens.tolist()
