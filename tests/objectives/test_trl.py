"""The built-in objectives give the losses and gradient norms of TRL's own trainers."""

import json
from importlib import import_module
from pkgutil import resolve_name

import datasets
import numpy as np
import PIL.Image
import pytest
import torch
import transformers
import trl

from nemo_vlm.objectives.grpo.rewards import Rewards
from nemo_vlm.objectives.runtime.rollouts import RolloutSampler, sampled_tokens
from tests.support import reference
from tests.support.answers import script
from tests.support.commands import read_metrics
from tests.support.objectives import WRONG, as_feedback, as_pairs, by_tokens, write_jsonl
from tests.support.published import tiny_checkpoint
from tests.support.reference import BATCH, STEPS, assert_same_history, load_model, train

pytestmark = pytest.mark.slow
extra = pytest.mark.exhaustive

RIGHT = ["It is a red square.", "yes", "There are two of them.", "red"]
GROUP, LIMIT = 4, 6
EXTRA_STOPS = range(100, 160)
RECIPE = {
    "max_steps": STEPS,
    "learning_rate": reference.LR,
    "lr_scheduler_type": "constant",
    "adam_epsilon": reference.EPS,
    "weight_decay": reference.DECAY,
    "max_grad_norm": reference.CLIP,
    "train_sampling_strategy": "sequential",
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "gradient_checkpointing": False,
    "use_cpu": True,
    "bf16": False,
}


def turn(role, text, image=False):
    return [
        {"role": role, "content": [{"type": "image"}] * image + [{"type": "text", "text": text}]}
    ]


@pytest.fixture
def source(tmp_path):
    """A tiny model whose template has no newline after a turn, which TRL would score."""
    folder = tiny_checkpoint("smolvlm", tmp_path / "source")
    file = folder / "chat_template.jinja"
    file.write_text(file.read_text().replace("<end_of_utterance>\\n", "<end_of_utterance>"))
    return folder


def write_data(folder, images=True, **columns):
    """Returns our override for the records, and TRL's dataset of the same."""
    random, records = np.random.default_rng(0), []
    for number in range(STEPS * BATCH):
        record = {"prompt": turn("user", f"What is in picture {number}?", images)}
        record |= {
            name: turn("assistant", texts[number % len(texts)]) for name, texts in columns.items()
        }
        if images:
            record["images"] = [str(folder / f"{number}.png")]
            pixels = random.integers(0, 256, (40, 40, 3), dtype=np.uint8)
            PIL.Image.fromarray(pixels).save(record["images"][0])
        records.append(record)
    dataset = datasets.Dataset.from_list(records)
    if images:
        dataset = dataset.cast_column("images", datasets.List(datasets.Image()))
    return f"data.train={write_jsonl(records, folder / 'train.jsonl')}", dataset


def ours(tmp_path, source, *overrides, **settings):
    objective_overrides = (f"objective.{key}={value}" for key, value in settings.items())
    return train(
        tmp_path / "run",
        "model=auto",
        f"model.pretrained={source}",
        *overrides,
        *objective_overrides,
    )


def history(trainer):
    trainer.train()
    return [(row["loss"], row["grad_norm"]) for row in trainer.state.log_history if "loss" in row]


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": "sigmoid", "sft_weight": 0.3},
        {"loss_type": "ipo"},
        {"loss_type": "robust", "label_smoothing": 0.2},
        {"loss_type": "hinge"},
        pytest.param({"loss_type": "sigmoid"}, marks=extra),
    ],
    ids=str,
)
def test_dpo_matches_trl(tmp_path, source, settings):
    data, dataset = write_data(tmp_path, chosen=RIGHT, rejected=WRONG)
    actual = ours(tmp_path, source, "objective=dpo", data, beta=0.4, **settings)
    trl_settings = dict(settings)
    if weight := trl_settings.pop("sft_weight", 0):
        trl_settings |= {
            "loss_type": [trl_settings["loss_type"], "sft"],
            "loss_weights": [1, weight],
        }
    trainer = trl.DPOTrainer(
        load_model(source),
        load_model(source),
        args=trl.DPOConfig(
            str(tmp_path), per_device_train_batch_size=BATCH, beta=0.4, **RECIPE, **trl_settings
        ),
        train_dataset=dataset,
        processing_class=transformers.AutoProcessor.from_pretrained(source),
    )
    assert_same_history(actual, history(trainer))
    last, expected = read_metrics(tmp_path / "run")[-1], trainer.state.log_history[STEPS - 1]
    assert last["train/reward_margin"] == pytest.approx(expected["rewards/margins"], abs=1e-4)
    assert last["train/reward_accuracy"] == pytest.approx(expected["rewards/accuracies"])


def test_simpo_matches_trl(tmp_path, source):
    """TRL implements SimPO only in a text-only trainer."""
    cpo = import_module("trl.experimental.cpo")
    data, dataset = write_data(tmp_path, images=False, chosen=RIGHT, rejected=WRONG)
    settings = {"loss_type": "simpo", "beta": 2.0, "simpo_gamma": 0.7}
    actual = ours(tmp_path, source, "objective=dpo", data, **settings)
    trainer = cpo.CPOTrainer(
        load_model(source),
        args=cpo.CPOConfig(
            str(tmp_path), per_device_train_batch_size=BATCH, cpo_alpha=0, **RECIPE, **settings
        ),
        train_dataset=dataset,
        processing_class=transformers.AutoTokenizer.from_pretrained(source),
    )
    assert_same_history(actual, history(trainer))


@pytest.mark.parametrize(
    "settings",
    [
        {"desirable_weight": 0.7, "undesirable_weight": 1.6},
        pytest.param({"loss_type": "apo_zero_unpaired"}, marks=extra),
    ],
    ids=["kto", "apo"],
)
def test_kto_matches_trl(tmp_path, source, settings):
    _, dataset = write_data(tmp_path, completion=RIGHT)
    file, labels = tmp_path / "train.jsonl", [n % 3 != 1 for n in range(STEPS * BATCH)]
    write_jsonl(as_feedback(map(json.loads, file.read_text().splitlines())), file)
    actual = ours(tmp_path, source, "objective=kto", f"data.train={file}", beta=0.4, **settings)
    trainer = trl.KTOTrainer(
        load_model(source),
        load_model(source),
        args=trl.KTOConfig(
            str(tmp_path), per_device_train_batch_size=BATCH, beta=0.4, **RECIPE, **settings
        ),
        train_dataset=dataset.add_column("label", labels),
        processing_class=transformers.AutoProcessor.from_pretrained(source),
    )
    assert_same_history(actual, history(trainer))
    last, expected = read_metrics(tmp_path / "run")[-1], trainer.state.log_history[STEPS - 1]
    for name in "chosen", "rejected":
        assert last[f"train/reward_{name}"] == pytest.approx(expected[f"rewards/{name}"], abs=1e-4)
    if "loss_type" not in settings:
        assert 0.1 < last["train/kl"] == pytest.approx(expected["kl"], abs=1e-4)


def test_orpo_matches_its_definition(tmp_path):
    """TRL's ORPO trainer takes no images, and unlike the paper it also trains on the prompt."""
    source, weight = tiny_checkpoint("qwen2_vl", tmp_path / "source"), 0.6
    examples, _ = reference.write_examples(tmp_path, "qwen2_vl")
    inputs, records = reference.Inputs(source), as_pairs([each.record() for each in examples])

    def last_answer_only(example):
        encoded = inputs.supervised(example)
        encoded["labels"][:, : inputs.prompt(example)["input_ids"].shape[1]] = -100
        return encoded

    def loss_of(model, batch):
        nll = torch.stack([torch.stack([model(**side).loss for side in pair]) for pair in batch])
        odds = (-nll).exp() / (1 - (-nll).exp())
        return (nll[:, 0] - weight * (odds[:, 0] / odds[:, 1]).log().sigmoid().log()).mean()

    pairs = []
    for example, record in zip(examples, records, strict=True):
        turns = [*example.turns[:-1], ("assistant", [record["rejected_response"]])]
        pairs.append([last_answer_only(example), last_answer_only(reference.Example(turns))])
    data = f"data.train={write_jsonl(records, tmp_path / 'pairs.jsonl')}"
    actual = ours(tmp_path, source, "objective=orpo", data, beta=weight)
    assert_same_history(actual, reference.train_reference(load_model(source), pairs, loss_of))


@pytest.fixture
def sampled(tmp_path, monkeypatch):
    """Records our completions. Extra stop tokens make their lengths differ."""
    file, sample = tmp_path / "noted.jsonl", RolloutSampler.sample

    def noting(self, *arguments):
        self.tokenizer.stop_ids = (*self.tokenizer.stop_ids, *EXTRA_STOPS)
        groups = sample(self, *arguments)
        with file.open("a") as out:
            ids = [sampled_tokens(each).tolist() for index in groups for each in groups[index]]
            print(json.dumps(ids), file=out)
        return groups

    monkeypatch.setattr(RolloutSampler, "sample", noting)
    return lambda: list(map(json.loads, file.read_text().splitlines()))


def reward(completion_ids, **_):
    return by_tokens(completion_ids)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"loss_type": "grpo", "beta": 0.3, "temperature": 0.7, "scale_rewards": "batch"},
        {"loss_type": "dr_grpo", "scale_rewards": "none", "num_iterations": 2}
        | {"epsilon": 0.05, "epsilon_high": 0.1},
        {"importance_sampling_level": "sequence", "loss_type": "grpo", "num_iterations": 2}
        | {"epsilon": 0.03, "epsilon_high": 0.04, "beta": 0.2, "mask_truncated_completions": True},
        {"loss_type": "cispo", "num_iterations": 2, "epsilon_high": 1.05}
        | {"mask_truncated_completions": True},
        pytest.param({"loss_type": "cispo", "beta": 0.1}, marks=extra),
        pytest.param(
            {"importance_sampling_level": "sequence", "num_iterations": 2, "epsilon": 0.15},
            marks=extra,
        ),
    ],
    ids=[
        "dapo",
        "grpo with KL",
        "dr_grpo with clipping",
        "gspo",
        "cispo",
        "cispo once",
        "gspo dapo",
    ],
)
def test_grpo_matches_trl_on_the_same_completions(tmp_path, source, sampled, settings):
    data, dataset = write_data(tmp_path)
    settings = settings | {"num_generations": GROUP, "max_completion_length": LIMIT}
    rewards = "objective.rewards=tests.support.objectives.by_tokens"
    actual = ours(tmp_path, source, "objective=grpo", data, rewards, **settings)
    answers, updates = iter(sampled()), settings.get("num_iterations", 1)
    assert len({len(ids) for step in sampled() for ids in step}) > 2

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, *_, **__):
            return next(answers), None, None

    recipe = RECIPE | {"max_steps": STEPS * updates, "shuffle_dataset": False}
    trainer = Replaying(
        load_model(source),
        reward,
        args=trl.GRPOConfig(
            str(tmp_path), per_device_train_batch_size=BATCH * GROUP, **recipe, **settings
        ),
        train_dataset=dataset,
        processing_class=transformers.AutoProcessor.from_pretrained(source),
    )
    trainer.eos_token_ids = [*trainer.eos_token_ids, *EXTRA_STOPS]
    expected = history(trainer)[updates - 1 :: updates]
    for (loss, norm), (their_loss, their_norm) in zip(actual, expected, strict=True):
        assert loss == pytest.approx(their_loss, rel=1e-4, abs=1e-6)  # advantages cancel in it
        assert norm == pytest.approx(their_norm, rel=1e-4)
    rows = read_metrics(tmp_path / "run")
    if updates > 1:
        assert all(0 < row["train/clipped_share"] < 1 for row in rows)
    for row, theirs in zip(rows, trainer.state.log_history[::updates], strict=False):
        assert 0 < row["train/cut_off_share"] < 1
        assert row["train/reward_std"] == pytest.approx(theirs["reward_std"], rel=1e-5)
        assert row["train/entropy"] == pytest.approx(theirs["entropy"], rel=0.1)  # an estimate


def brightness(images, **_):
    return [np.asarray(sample_images[0]).mean() for sample_images in images]


def sizes(prompts, completions, **_):
    """Counts characters if the prompts are plain, and otherwise messages."""
    return [100 * len(p) + len(c) for p, c in zip(prompts, completions, strict=True)]


async def by_step(Level, trainer_state, **_):
    return [10 * trainer_state.global_step + trainer_state.max_steps + each for each in Level]


OF_IDS = {
    "trl.rewards.get_repetition_penalty_reward": {"ngram_size": 2},
    "trl.rewards.get_soft_overlong_punishment": {"max_completion_len": 60, "soft_punish_cache": 40},
}
OF_ANY_PROMPT = OF_IDS | {f"{__name__}.{name}": {} for name in ("sizes", "by_step")}
OF_CONVERSATIONS = OF_ANY_PROMPT | {
    "trl.rewards.accuracy_reward": {},
    "trl.rewards.reasoning_accuracy_reward": {},
    "trl.rewards.think_format_reward": {},
    "trl.rewards.get_cosine_scaled_reward": {"max_len": 60},
    f"{__name__}.brightness": {},
}
SAID = [r"<think>Half.</think> \boxed{\frac{1}{2}}", r"It is \boxed{0.5} ", "<think>no no no", "3"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_plain", [False, True], ids=["conversational", "plain"])
def test_reward_values_match_trl(tmp_path, source, sampled, monkeypatch, is_plain):
    """With plain prompts TRL takes no images, and its rewards of the text fail."""
    _, dataset = write_data(tmp_path, images=not is_plain)
    records = list(map(json.loads, (tmp_path / "train.jsonl").read_text().splitlines()))
    for number, record in enumerate(records):
        record |= {"solution": [r"$\frac{1}{2}$", "$3$"][number % 2], "Level": number}
        record |= {"prompt": f"What is {number}?"} if is_plain else {}
    for name in ("solution", "Level", *["prompt"] * is_plain):
        dataset = dataset.remove_columns([name] if name in dataset.column_names else [])
        dataset = dataset.add_column(name, [record[name] for record in records])
    targets, noted = OF_ANY_PROMPT if is_plain else OF_CONVERSATIONS, tmp_path / "rewards.jsonl"
    score = Rewards.__call__

    def noting(*arguments):
        scores = score(*arguments)
        with noted.open("a") as out:
            print(json.dumps(scores.rewards.reshape(-1, len(targets)).tolist()), file=out)
        return scores

    monkeypatch.setattr(Rewards, "__call__", noting)
    script(monkeypatch, lambda _, copy: SAID[copy])
    rewards = [
        f"objective.rewards.r{number}.{key}={value}"
        for number, (target, arguments) in enumerate(targets.items())
        for key, value in {"_target_": target, **arguments}.items()
    ]
    data = f"data.train={write_jsonl(records, tmp_path / 'train.jsonl')}"
    settings = {"num_generations": GROUP, "max_completion_length": 60}
    ours(tmp_path, source, "objective=grpo", data, *rewards, **settings)
    answers, expected = iter(sampled()), []

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, *_, **__):
            return next(answers), None, None

        def _calculate_rewards(self, *arguments):
            expected.append(super()._calculate_rewards(*arguments))
            return expected[-1]

    recipe = RECIPE | {"shuffle_dataset": False, "per_device_train_batch_size": BATCH * GROUP}
    Replaying(
        load_model(source),
        [
            resolve_name(name)(**kwargs) if kwargs else resolve_name(name)
            for name, kwargs in targets.items()
        ],
        args=trl.GRPOConfig(str(tmp_path), **recipe, **settings),
        train_dataset=dataset,
        processing_class=transformers.AutoProcessor.from_pretrained(source),
    ).train()
    actual = np.array(list(map(json.loads, noted.read_text().splitlines())))
    np.testing.assert_allclose(actual, np.array(expected), rtol=1e-6)
    varies = np.ptp(actual, axis=(0, 1)) > 0
    assert varies.sum() == len(targets) - (not is_plain)  # all but `sizes` of messages


@pytest.mark.parametrize(
    ("beta", "on_policy"), [(0.0, False), (0.3, True), pytest.param(1.0, True, marks=extra)]
)
def test_distillation_matches_trl(tmp_path, source, sampled, beta, on_policy):
    teacher = tiny_checkpoint("smolvlm", tmp_path / "teacher", text_config={"hidden_size": 96})
    data, dataset = write_data(tmp_path, completion=RIGHT)
    settings = {"beta": beta, "temperature": 1.5}
    sampling = {"on_policy": True, "max_completion_length": LIMIT} if on_policy else {}
    actual = ours(
        tmp_path, source, "objective=distill", data, teacher=teacher, **settings, **sampling
    )
    processor = transformers.AutoProcessor.from_pretrained(source)
    given = [processor.tokenizer.encode(f" {text}<end_of_utterance>") for text in RIGHT * STEPS]
    answers = iter(sampled() if on_policy else [given[n * BATCH :][:BATCH] for n in range(STEPS)])

    class Replaying(trl.DistillationTrainer):
        def _generate_single_turn(self, *_, **__):
            return next(answers)

    recipe = RECIPE | {"shuffle_dataset": False}
    trainer = Replaying(
        load_model(source),
        load_model(teacher),
        args=trl.DistillationConfig(
            str(tmp_path), per_device_train_batch_size=BATCH, **recipe, **settings
        ),
        train_dataset=dataset.remove_columns("completion"),
        processing_class=processor,
    )
    assert_same_history(actual, history(trainer))
