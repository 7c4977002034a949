"""Each objective matches one process in any parallel layout, and resumes bit for bit."""

import json
import shutil
from pathlib import Path

import pytest

from nemo_vlm.cli.verification.comparison import compare
from tests.support.commands import read_metrics, run_command
from tests.support.layouts import (
    assert_agree,
    assert_like_one_process,
    examples_of,
    layout,
    model_and_data,
    tiny_config,
    traced,
    traced_in_one_process,
)
from tests.support.objectives import as_feedback, as_pairs, numbered, write_jsonl
from tests.support.published import tiny_checkpoint
from tests.support.runs import inject_fault

pytestmark = pytest.mark.slow

LORA = "peft=lora peft.rank=3 peft.train_in_full=[connector]"
SAMPLES = "objective.max_completion_length=5"
GRPO = f"objective=grpo objective.num_generations=3 {SAMPLES}"
GRPO += " objective.rewards=tests.support.objectives.some_groups"
OBJECTIVES = {
    "dpo": "objective=dpo objective.beta=0.5",
    "dpo lora": f"objective=dpo objective.sft_weight=0.2 {LORA}",
    "kto": "objective=kto objective.beta=0.5",
    "kto lora": f"objective=kto objective.undesirable_weight=2 {LORA}",
    "orpo": "objective=orpo objective.beta=0.5",
    "orpo lora": f"objective=orpo {LORA}",
    "grpo": f"{GRPO} objective.scale_rewards=batch",
    "grpo once": f"{GRPO} objective.beta=0.2 optim.lr=1e-3",
    "grpo kl": f"{GRPO} objective.beta=0.2 objective.num_iterations=2 optim.lr=1e-3",
    "grpo dapo": f"{GRPO} objective.max_resample_times=2 objective.scale_rewards=batch "
    "objective.importance_sampling_level=sequence objective.num_iterations=2 optim.lr=1e-3",
    "grpo cispo": f"{GRPO} objective.loss_type=cispo objective.epsilon_high=1.02 "
    "objective.num_iterations=2 optim.lr=1e-3",
    "grpo gspo lora": f"{GRPO} objective.max_resample_times=2 objective.num_iterations=2 "
    f"objective.importance_sampling_level=sequence optim.lr=1e-3 {LORA}",
    "distill": "objective=distill",
    "distill own": f"objective=distill objective.on_policy=true {SAMPLES}",
}
IN_CI = {
    ("dpo", "qwen3_vl", "dp=2 cp=2"),
    ("dpo lora", "qwen3_5", "tp=2 sp pp=2"),
    ("kto", "qwen3_vl", "dp=2 pp=2"),
    ("grpo", "qwen3_5_moe", "dp=2 pp=2 ep=2 zero"),
    ("distill", "qwen2_5_vl", "tp=2 sp pp=2"),
}
EVERY = {
    (objective, "qwen3_vl", settings)
    for objective in OBJECTIVES
    for settings in ("dp=3 zero", "tp=2 sp pp=2 vpp=2 cp=2")
} | {(objective, "gemma4_small", "tp=2 cp=2") for objective in ("dpo", "kto", "grpo once")}
EVERY |= {
    ("grpo kl", "qwen2_vl", "tp=2 cp=2"),
    ("grpo dapo", "smolvlm", "dp=2 pp=2"),
    ("distill own", "smolvlm", "dp=2 cp=2"),
}
EVERY |= {
    (objective, model, "tp=2")
    for objective in ("kto lora", "orpo")
    for model in ("qwen2_vl", "qwen2_5_vl", "qwen3_5", "qwen3_5_moe", "gemma4_small", "perceiver")
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("objectives")


def settings_of(folder, objective, model, change=list):
    records = change([example.record() for example in examples_of(model)])
    if objective.startswith(("dpo", "orpo")):
        records = as_pairs(records)
    elif objective.startswith("kto"):
        records = as_feedback(records)
    elif objective.startswith("grpo"):
        records = numbered(records)
    file = folder / f"{objective.split()[0]}-{model}-{change.__name__}.jsonl"
    if not file.exists():
        write_jsonl(records, file)
    settings = f"{OBJECTIVES[objective]} data.train={file}"
    if objective.startswith("distill"):  # with more padding in its vocabulary
        sizes = {"intermediate_size": 40, "vocab_size": 400}
        teacher = tiny_checkpoint(model, folder / f"teacher-{model}", text_config=sizes)
        settings += f" objective.teacher={teacher}"
    return settings


@pytest.mark.parametrize(
    ("objective", "model", "settings"),
    [
        pytest.param(*case, marks=() if case in IN_CI else pytest.mark.exhaustive)
        for case in sorted(IN_CI | EVERY)
    ],
)
def test_a_layout_agrees_with_one_process(tmp_path, folder, objective, model, settings):
    config = tiny_config(tmp_path, model, f"{settings_of(folder, objective, model)} {settings}")
    assert_like_one_process(config)
    first = next(compare(Path(config.run_dir), traced_in_one_process(config)))
    assert first.numbers["grad_norm"][0] > 1e-3


@pytest.mark.exhaustive
@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_a_record_whose_image_fails_to_decode_is_ignored(tmp_path, folder, objective):
    def good(records):
        return [records[2], records[4], records[5]]

    def with_a_bad_one(records):
        whole = Path(records[8]["images"][0]).read_bytes()
        (folder / "cut.png").write_bytes(whole[: len(whole) // 2])
        return [*good(records), records[8] | {"images": [str(folder / "cut.png")]}]

    bad, fine = (
        settings_of(folder, objective, "qwen3_vl", case) for case in (with_a_bad_one, good)
    )
    ours = tiny_config(tmp_path, "qwen3_vl", f"{bad} dp=2 data.max_bad_fraction=0.5")
    reference = traced_in_one_process(tiny_config(tmp_path, "qwen3_vl", fine))
    assert_agree(traced(ours, tmp_path / "ours"), reference)


def test_kto_leaves_an_image_that_fails_to_decode_out_of_its_loss_and_its_kl(tmp_path, folder):
    def with_a_cut_image(records):
        whole = Path(records[2]["images"][0]).read_bytes()
        (folder / "cut.png").write_bytes(whole[: len(whole) // 2])
        return [records[4] | {"images": [str(folder / "cut.png")]}, *records[4:7]]

    settings = settings_of(folder, "kto", "smolvlm", with_a_cut_image)
    result = train(tmp_path, f"{settings} data.max_bad_fraction=0.5")
    assert result.code == 0, result.err
    rows = outcome(tmp_path)
    assert rows[0]["train/loss"] == 0.5 and all(row["train/grad_norm"] > 0 for row in rows)
    assert all(row["train/kl"] >= 0 for row in rows)


def train(run_dir, settings, *more):
    overrides = f"{settings} logger=none optim.schedule=constant checkpoint.every_n_steps=1"
    words = *settings.split(), *model_and_data("smolvlm")
    val = next(word for word in words if word.startswith("data.train="))
    overrides += (
        f" data.global_batch_size=2 {val.replace('train', 'val', 1)} trainer.val_generate_samples=0"
    )
    return run_command(
        "train", *model_and_data("smolvlm"), *layout(overrides), f"run_dir={run_dir}", *more
    )


def outcome(run_dir):
    rows = read_metrics(run_dir)
    return [{key: row[key] for key in row if not key.startswith("perf/")} for row in rows]


@pytest.mark.parametrize(
    "objective",
    [
        pytest.param("dpo", marks=pytest.mark.exhaustive),
        "grpo kl",
        *(
            pytest.param(case, marks=pytest.mark.exhaustive)
            for case in ("dpo lora", "kto", "kto lora", "orpo", "grpo dapo", "distill own")
        ),
    ],
)
def test_a_killed_run_resumes_bit_for_bit(tmp_path, folder, objective):
    settings = settings_of(folder, objective, "smolvlm")
    kill = inject_fault("Signal", step=3, name="SIGKILL", to="rank")
    assert train(tmp_path / "broken", f"{settings} checkpoint.background=false", kill).code
    assert (tmp_path / "broken/checkpoints/step-1").is_dir()
    for name in "broken", "whole":
        result = train(tmp_path / name, settings)
        assert result.code == 0, result.err
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")
    assert (tmp_path / "broken/hf/config.json").is_file()
    if objective == "grpo kl":
        broken, whole = ((tmp_path / n / "sampled.jsonl").read_text() for n in ("broken", "whole"))
        assert broken == whole and len(whole.splitlines()) == 3 * 2 * 3
        assert json.loads(whole.splitlines()[0]).keys() >= {
            "question",
            "answer",
            "reward",
            "images",
        }
        assert "val/reward" in outcome(tmp_path / "whole")[-1]


@pytest.mark.exhaustive
def test_dpo_reference_is_stored_and_never_computed_from_trained_weights(tmp_path, folder):
    base = tiny_checkpoint("smolvlm", tmp_path / "base")
    settings, run = settings_of(folder, "dpo", "smolvlm"), tmp_path / "run"
    assert train(tmp_path / "whole", f"{settings} trainer.max_steps=6").code == 0
    first = f"{settings} model.pretrained={base}"
    alone = f"{settings} model.pretrained={run} model.tokenizer={run} trainer.max_steps=6"
    assert train(run, f"{first} trainer.max_steps=1").code == 0

    rejected = train(run, alone)  # the later pairs have no reference yet
    assert rejected.code and "weights that this run began with" in rejected.err
    assert train(run, f"{first} trainer.max_steps=5").code == 0  # one whole epoch
    shutil.rmtree(base)
    result = train(run, alone)
    assert result.code == 0, result.err
    losses = [[row["train/loss"] for row in outcome(tmp_path / name)] for name in ("run", "whole")]
    assert losses[0] == losses[1]


@pytest.mark.exhaustive
def test_the_reference_includes_a_continued_adapter(tmp_path, folder):
    assert train(tmp_path / "first", f"{LORA} trainer.max_steps=2 optim.lr=0.05").code == 0
    settings = settings_of(folder, "dpo", "smolvlm")
    result = train(tmp_path / "dpo", f"{settings} model.pretrained={tmp_path}/first peft=continue")
    assert result.code == 0, result.err
    first, second, _ = (row["train/reward_chosen"] for row in outcome(tmp_path / "dpo"))
    assert abs(first) < 1e-4 < abs(second)
