"""Tests multi-stage training, where a run starts from an earlier run or adapter, against peft."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file

from nemo_vlm.checkpoint.hf.export import export, export_folder
from nemo_vlm.checkpoint.hf.load import check_weights
from nemo_vlm.checkpoint.hf.serving import video_advice
from nemo_vlm.checkpoint.manifest import read_manifest, sync_and_hash, write_manifest
from nemo_vlm.checkpoint.pretrained.sources import locate
from nemo_vlm.config.errors import UserError
from nemo_vlm.config.files import read_config
from nemo_vlm.data.dataset import open_datasets
from nemo_vlm.data.encoding.encoder import SampleEncoder
from nemo_vlm.reporting.overview import inherited_settings
from tests.support.config import make_config
from tests.support.published import edit_json, tiny_checkpoint
from tests.support.reference import (
    Inputs,
    assert_same_history,
    assert_same_weights,
    load_model,
    mean_loss,
    read_tensors,
    train,
    train_reference,
    write_examples,
)

pytestmark = pytest.mark.slow

LORA = ("peft=lora", "optim.lr=1e-2")


class Stages:
    """Trains a chain of runs from one tiny model, each in a subfolder of `folder`."""

    def __init__(self, folder, family="qwen2_vl"):
        self.folder, self.source = folder, tiny_checkpoint(family, folder / "source")
        examples, self.data = write_examples(folder / "data", family)
        inputs = Inputs(self.source)
        self.samples = [inputs.supervised(example) for example in examples]

    def train(self, name, start, *overrides, steps=1):
        model = ("model=auto", f"model.pretrained={self.folder / start}", f"data.train={self.data}")
        return train(self.folder / name, *model, f"trainer.max_steps={steps}", *overrides)

    def check_exports(self, name, expected, step=1):
        """Checks the merged and adapter exports against `expected`. Returns the adapter config."""
        checkpoint = self.folder / name / f"checkpoints/step-{step}"
        merged, adapter = self.folder / "merged", self.folder / "adapter"
        export(checkpoint, merged)
        export(checkpoint, adapter, merge=False)
        config = json.loads((adapter / "adapter_config.json").read_text())
        adapted = PeftModel.from_pretrained(load_model(config["base_model_name_or_path"]), adapter)
        for model in (load_model(merged), adapted.merge_and_unload()):
            assert_same_weights(model, expected)
        return config


def as_release_0_1_0(run):
    """Removes from a run's folder whatever release 0.1.0 did not write."""
    for kept in run.glob("checkpoints/base-*"):
        shutil.rmtree(kept)
    for file in (*run.glob("checkpoints/*/record.json"), *run.glob("hf/nemo_vlm.json")):
        edit_json(file, replaceable=None)
    for checkpoint in run.glob("checkpoints/step-*"):
        origin = json.loads((checkpoint / "assets/origin.json").read_text()) | {"format_version": 1}
        for place in origin["sources"].values():
            del place["reference"]
        (checkpoint / "assets/origin.json").write_text(json.dumps(origin))
        files = [checkpoint / name for name in read_manifest(checkpoint)]
        write_manifest(checkpoint, sync_and_hash(checkpoint, files))


@pytest.mark.exhaustive
def test_stage_two_outlives_stage_one(tmp_path):
    stages = Stages(tmp_path)
    first = (*LORA, "peft.rank=4", "peft.parts=[vision,decoder]", "checkpoint.keep_last=1")
    second = (*LORA, "peft.rank=2", "peft.alpha=3", "peft.modules=[q,down]")
    stages.train("a", "source", *first)
    [(loss, _)] = stages.train("b", "a", *second)
    assert loss == pytest.approx(
        mean_loss(load_model(tmp_path / "a/hf"), stages.samples[:3]).item()
    )
    expected = load_model(tmp_path / "b/hf")

    stages.train("a", "source", *first, steps=2)
    assert not (tmp_path / "a/checkpoints/step-1").exists()
    config = stages.check_exports("b", expected)
    assert (config["r"], config["base_model_name_or_path"]) == (6, str(stages.source))

    shutil.rmtree(tmp_path / "a")
    stages.check_exports("b", expected)
    # The original command resumes the run, even after the run was moved.
    (tmp_path / "b").rename(tmp_path / "moved")
    loss, _ = stages.train("moved", "a", *second, steps=2)[1]
    assert loss == pytest.approx(mean_loss(expected, stages.samples[3:6]).item(), rel=1e-5)
    # So does its config.yaml, which by now names the copy.
    named = read_config(tmp_path / "moved/config.yaml").model.pretrained
    again = (tmp_path / "moved").rename(tmp_path / "again")
    assert auto_config(tmp_path, named, f"run_dir={again}").model.pretrained.startswith(str(again))


@pytest.mark.exhaustive
@pytest.mark.parametrize("start", ["a", "a/hf", "shipped"])
def test_a_third_stage_outlives_a_full_first_and_a_second(tmp_path, start):
    stages = Stages(tmp_path, "smolvlm")
    stages.train("a", "source")
    export(tmp_path / "a/checkpoints/step-1", tmp_path / "shipped")
    stages.train("b", start, *LORA, "peft.train_in_full=[connector]")
    stages.train("c", "b", *LORA, "peft.rank=2")
    expected = load_model(tmp_path / "c/hf")
    # An adapter names an export as its base only if no longer run will replace that.
    base = "shipped" if start == "shipped" else "adapter/base"
    assert stages.check_exports("c", expected)["base_model_name_or_path"] == f"{tmp_path}/{base}"
    for deleted in ("source", "a", "b", "shipped"):
        shutil.rmtree(tmp_path / deleted)
    config = stages.check_exports("c", expected)
    assert (config["r"], config["base_model_name_or_path"]) == (18, f"{tmp_path}/adapter/base")

    stages.train("d", "adapter", "peft=continue")
    expected = load_model(tmp_path / "d/hf")
    for deleted in ("c", "adapter"):
        shutil.rmtree(tmp_path / deleted)
    assert stages.check_exports("d", expected)["r"] == 18


@pytest.mark.parametrize("start", ["a", "a/hf"])
@pytest.mark.exhaustive
def test_stages_that_were_stored_with_no_copy_are_protected(tmp_path, start):
    stages = Stages(tmp_path, "smolvlm")
    first = (*LORA, "checkpoint.keep_last=1")
    stages.train("a", "source", *first)
    as_release_0_1_0(tmp_path / "a")
    stages.train("b", start, *LORA)
    as_release_0_1_0(tmp_path / "b")
    expected = load_model(tmp_path / "b/hf")

    stages.train("a", "source", *first, "checkpoint.every_n_steps=1", steps=3)
    assert sorted(path.name for path in tmp_path.glob("a/checkpoints/step-*")) == [
        "step-1",
        "step-3",
    ]
    stages.check_exports("b", expected)
    stages.train("b", start, *LORA)  # the run is finished, but now copies its base
    shutil.rmtree(tmp_path / "a")
    stages.check_exports("b", expected)


@pytest.mark.exhaustive
def test_exporting_a_stored_run_again_keeps_the_earlier_export(tmp_path):
    stages = Stages(tmp_path, "smolvlm")
    stages.train("a", "source")
    as_release_0_1_0(tmp_path / "a")
    stages.train("b", "a/hf", *LORA)
    as_release_0_1_0(tmp_path / "b")
    export(tmp_path / "a/checkpoints/step-1", tmp_path / "a/hf", dtype="float16")
    stages.check_exports("b", load_model(tmp_path / "b/hf"))


def save_peft_adapter(source, out, **settings):
    torch.manual_seed(0)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "down_proj"]} | settings
    model = get_peft_model(load_model(source), LoraConfig(**settings))
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and "lora_A" not in name:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(out)
    return model


@pytest.mark.exhaustive
def test_the_copy_stays_when_a_restart_names_the_same_weights_elsewhere(tmp_path):
    stages = Stages(tmp_path, "smolvlm")
    shipped, published = tmp_path / "shipped", tmp_path / "published"
    export_folder(auto_config(tmp_path, stages.source).model, locate(str(stages.source)), shipped)
    stages.train("b", "shipped", *LORA)
    shipped.rename(published)
    (published / "nemo_vlm.json").unlink()  # like a hub's model, it now needs no copy
    stages.train("b", "published", *LORA)
    stages.check_exports("b", load_model(tmp_path / "b/hf"))


@pytest.mark.exhaustive
def test_a_stage_outlives_the_export_under_another_tools_adapter(tmp_path):
    stages = Stages(tmp_path, "smolvlm")
    shipped = tmp_path / "shipped"
    export_folder(auto_config(tmp_path, stages.source).model, locate(str(stages.source)), shipped)
    save_peft_adapter(shipped, tmp_path / "theirs")
    stages.train("b", "theirs", *LORA)
    for deleted in ("shipped", "theirs"):
        shutil.rmtree(tmp_path / deleted)
    stages.check_exports("b", load_model(tmp_path / "b/hf"))
    stages.train("b", "theirs", *LORA, steps=2)


def auto_config(tmp_path, source, *overrides):
    return make_config(tmp_path, "model=auto", f"model.pretrained={source}", *overrides)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["qkv", "proj", "lm_head"], "use_rslora": True},
        {"rank_pattern": {"q_proj": 6}, "alpha_pattern": {r"1\.mlp.down_proj": 20}},
        {"modules_to_save": ["merger", "lm_head"]},
    ],
)
def test_an_adapter_folder_loads_the_same_model_as_peft(tmp_path, settings):
    source, adapter = tiny_checkpoint("qwen2_vl", tmp_path / "source"), tmp_path / "adapter"
    peft_model = save_peft_adapter(source, adapter, **settings)
    export_folder(auto_config(tmp_path, adapter).model, locate(str(adapter)), tmp_path / "out")
    assert_same_weights(load_model(tmp_path / "out"), peft_model.merge_and_unload())


@pytest.mark.parametrize(
    ("changes", "overrides", "message"),
    [
        ({"use_dora": True}, (), "use_dora=true"),
        ({"init_lora_weights": "pissa"}, (), "init_lora_weights"),
        ({"peft_type": "IA3"}, (), "peft_type"),
        ({"base_model_name_or_path": "/gone"}, (), r"base model \(/gone\) cannot be found"),
        ({"base_model_name_or_path": None}, (), "not named"),
        ({}, ("peft=continue", "peft.rank=2"), "has rank 4"),
    ],
)
def test_unsupported_adapters_are_rejected(tmp_path, changes, overrides, message):
    save_peft_adapter(tiny_checkpoint("qwen2_vl", tmp_path / "source"), tmp_path / "adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", **changes)
    with pytest.raises(UserError, match=message):
        config = auto_config(tmp_path, tmp_path / "adapter", *overrides)
        check_weights(config.model, config.peft)


def test_no_tensor_of_an_adapter_is_left_unread(tmp_path):
    source, adapter = tiny_checkpoint("qwen2_5_vl", tmp_path / "source"), tmp_path / "adapter"
    save_peft_adapter(source, adapter, modules_to_save=["lm_head"])
    with pytest.raises(UserError, match="the embedding and the output layer separately"):
        check_weights(auto_config(tmp_path, adapter).model)

    save_peft_adapter(source, adapter)
    tensors = {name: tensor.clone() for name, tensor in read_tensors(adapter).items()}
    del tensors[max(tensors)]
    save_file(tensors, adapter / "adapter_model.safetensors")
    with pytest.raises(UserError, match=r"lora_A\.weight, which fits no layer"):
        check_weights(auto_config(tmp_path, adapter).model)
    with pytest.raises(UserError, match="has none"):
        auto_config(tmp_path, source, "peft=continue")


def test_a_run_continues_an_adapter_as_peft_does(tmp_path):
    stages = Stages(tmp_path)
    peft_model = save_peft_adapter(stages.source, tmp_path / "theirs").eval()
    history = stages.train("a", "theirs", "peft=continue", steps=3)
    assert_same_history(history, train_reference(peft_model, stages.samples))
    shutil.rmtree(tmp_path / "theirs")

    history = stages.train("b", "a", "peft=continue", steps=3)
    assert_same_history(history, train_reference(peft_model, stages.samples))
    config = stages.check_exports("b", peft_model.merge_and_unload(), step=3)
    assert (config["r"], config["lora_alpha"], config["rank_pattern"]) == (4, 6, {})


@pytest.mark.exhaustive
def test_a_nemo_vlm_adapter_continues_in_any_layout(tmp_path):
    stages = Stages(tmp_path, "qwen3_vl")
    parts = ("peft.parts=[vision,decoder]", "peft.train_in_full=[connector]", "peft.rank=4")
    stages.train("a", "source", *LORA, *parts)
    export(tmp_path / "a/checkpoints/step-1", tmp_path / "ours", merge=False)
    expected = stages.train("b", "a", "peft=continue", steps=2)
    layout = ("trainer.devices=2", "strategy.tensor_model_parallel_size=2")
    assert_same_history(stages.train("c", "ours", "peft=continue", *layout, steps=2), expected)
    assert expected[0][0] == pytest.approx(
        mean_loss(load_model(tmp_path / "a/hf"), stages.samples[:3]).item(), rel=1e-5
    )


def test_inherited_settings_are_shown_and_do_not_reject_other_data_files(tmp_path):
    source = tiny_checkpoint("smolvlm", tmp_path / "source")
    (first := tmp_path / "first.csv").write_text("vendor,total\n" + "Shop,5\n" * 3)
    (other := tmp_path / "other.csv").write_text("question,answer\nWhy?,Because.\n")
    settings = (
        "data.prompt=Read it.",
        "data.columns.answer=[vendor,total]",
        "data.max_pixels=1024",
    )
    model = ("model=auto", f"model.pretrained={source}", *LORA, "trainer.max_steps=1")
    train(tmp_path / "a", *model, f"data.train={first}", *settings)

    def answer(file, *overrides):
        config = auto_config(tmp_path, tmp_path / "a", f"data.train={file}", *overrides)
        return open_datasets(config, SampleEncoder(config))[0][0].turns[-1].parts

    assert answer(first) == ('{"vendor": "Shop", "total": "5"}',)
    assert answer(other) == ("Because.",)
    with pytest.raises(UserError, match="vendor"):
        answer(other, "data.columns.answer=[vendor,total]")

    overview = "\n".join(
        text for _, text in inherited_settings(auto_config(tmp_path, tmp_path / "a", "data.fps=1"))
    )
    for fact in (
        "at step 1",
        "rank 16, which is frozen",
        'prompt="Read it."',
        "=[vendor,total]",
        "pixels=1024",
    ):
        assert fact in overview
    assert "fps" not in overview and inherited_settings(auto_config(tmp_path, source)) == []


def test_an_older_export_passes_on_its_data_rules_with_a_notice(tmp_path):
    source = tiny_checkpoint("qwen2_5_vl", tmp_path / "source")
    data = auto_config(tmp_path, source).data
    assert (data.box_format, data.video_sampling) == ("json", "processor")

    (source / "nemo_vlm.json").write_text(json.dumps({"data": {"fps": 1}}))
    config = auto_config(tmp_path, source)
    assert inherited_settings(config) == [
        ("Inherited", "data.fps=1 data.box_format=markup data.video_sampling=fill")
    ]
    assert "video_sampling=fill" in video_advice(config.model, config.data)
