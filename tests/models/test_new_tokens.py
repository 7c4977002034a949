"""`model.add_tokens`, compared with transformers' resized models and peft's trainable tokens."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from nemo_vlm.checkpoint.hf.export import export
from nemo_vlm.checkpoint.tensors import Reader
from nemo_vlm.config.errors import UserError
from nemo_vlm.data.encoding.tokenizer import load_tokenizer
from nemo_vlm.nn.embedding import VocabParallelEmbedding
from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.planning.layers import LOGITS_AT_ONCE
from nemo_vlm.planning.parameters import stage_parameters
from nemo_vlm.planning.stages import plan_stages
from tests.checkpoint.hf.test_adapter import RANK, rewind_first_step
from tests.support.commands import run_command
from tests.support.config import make_config
from tests.support.layouts import assert_like_one_process, layout, model_and_data
from tests.support.objectives import as_pairs, write_jsonl
from tests.support.published import VOCAB_SIZE, tiny_checkpoint
from tests.support.reference import (
    Example,
    Inputs,
    assert_identical,
    assert_same_history,
    assert_same_weights,
    load_model,
    mean_loss,
    read_tensors,
    train,
    train_reference,
    write_examples,
    write_records,
)
from tests.support.runs import digests, exhaustive_case, inject_fault

slow = pytest.mark.slow
FEW = ["<cell>", "</cell>"]  # these fit in the tiny models' spare rows
MANY = ["<cell>", *(f"<loc_{number}>" for number in range(80)), "</cell>"]
LORA = ("peft=lora", f"peft.rank={RANK}", "peft.alpha=12", "peft.modules=[q,v]")
FROZEN = ("model.freeze=[vision,connector,decoder]",)
TIED, UNTIED = (
    {"tie_word_embeddings": tied, "text_config": {"tie_word_embeddings": tied}}
    for tied in (True, False)
)


def adding(tokens):
    return f"model.add_tokens=[{','.join(tokens)}]"


class Tagged:
    """A tiny checkpoint, and data whose questions and answers have tags."""

    def __init__(self, folder, family="qwen2_vl", **changes):
        self.folder, self.source = folder, tiny_checkpoint(family, folder / "source", **changes)
        self.examples = [
            Example([(role, [*parts, "<cell>7<loc_79></cell>"]) for role, parts in example.turns])
            for example in write_examples(folder / "data", family)[0]
        ]
        self.data = write_records(self.examples, folder / "data/tagged.jsonl")

    def train(self, name, *overrides, start=None):
        source = self.folder / start if start else self.source
        settings = "model=auto", f"model.pretrained={source}", f"data.train={self.data}"
        by_key = {word.partition("=")[0]: word for word in (*settings, *overrides)}
        return train(self.folder / name, *by_key.values())

    def samples(self, folder):
        """Returns transformers' inputs, with the tokenizer of an export."""
        inputs = Inputs(self.folder / folder)
        return [inputs.supervised(example) for example in self.examples]

    def resized(self, tokens):
        """Returns transformers' model with each new token's rows set to the mean of its pieces."""
        model = load_model(self.source)
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.source)
        pieces = [tokenizer.encode(token, add_special_tokens=False) for token in tokens]
        tokenizer.add_tokens(tokens)
        if len(tokenizer) > VOCAB_SIZE:
            model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        ids = tokenizer.convert_tokens_to_ids(tokens)
        for table in tables(model).values():
            table.data[ids] = torch.stack([table.data[each].mean(dim=0) for each in pieces])
        return model, ids

    def adapter(self, run, step=3):
        out = self.folder / f"{run}-adapter-{step}"
        export(self.folder / f"{run}/checkpoints/step-{step}", out, merge=False)
        return out


def tables(model):
    """Returns the embeddings and any untied output layer of transformers' model, by module."""
    weights = model.named_parameters()
    return {n.removesuffix(".weight"): w for n, w in weights if re.search("embed_tok|lm_head", n)}


def load_as_advised(run, out):
    """Exports an adapter, and loads it with the lines of Python that the command prints."""
    result = run_command("export", f"model.pretrained={run}", f"out={out}", "merge=false")
    assert result.code == 0, result.err
    names = {"transformers": transformers, "peft": peft}
    exec("\n".join(re.findall(r"^  ((?:base|model)\b.*)", result.out, re.M)), names)
    return names["model"]


@slow
@pytest.mark.parametrize(
    ("family", "changes", "tokens"),
    [
        ("qwen2_vl", UNTIED, MANY),
        exhaustive_case("gemma4_small", {}, MANY),
        exhaustive_case("qwen2_vl", TIED, FEW),
        exhaustive_case("qwen2_5_vl", TIED, MANY),
        exhaustive_case("qwen3_vl", UNTIED, FEW),
        exhaustive_case("qwen3_5", {}, MANY),
        exhaustive_case("qwen3_vl_moe", {}, MANY),
        exhaustive_case("smolvlm", {}, MANY),
        exhaustive_case("gemma4", {}, MANY),
        exhaustive_case("gemma4_small", {}, FEW),
    ],
)
def test_rows_train_beside_lora_as_pefts_trainable_tokens_do(tmp_path, family, changes, tokens):
    case = Tagged(tmp_path, family, **changes)
    saving = "checkpoint.every_n_steps=1", "checkpoint.keep_last=3"
    history = case.train("run", adding(tokens), *LORA, *saving)

    base, ids = case.resized(tokens)
    indices = dict.fromkeys(tables(base), ids)
    after_one_step = peft.PeftConfig.from_pretrained(first := case.adapter("run", 1))
    assert after_one_step.trainable_token_indices == indices
    model = peft.get_peft_model(base, replace(after_one_step, inference_mode=False)).eval()
    for name, tensor in read_tensors(first).items():
        if "lora_A" in name:
            model.get_parameter(name.replace("lora_A", "lora_A.default")).data.copy_(tensor)
    rewind_first_step(model)
    assert_same_history(history, train_reference(model, case.samples("run/hf")))

    expected = model.merge_and_unload()
    assert_same_weights(load_model(tmp_path / "run/hf"), expected)
    adapted = load_as_advised(tmp_path / "run", tmp_path / "adapter")
    assert_same_weights(adapted.merge_and_unload(), expected)
    saved = Reader(tmp_path / "run/checkpoints/step-3").shapes
    assert {shape[0] for name, shape in saved.items() if "lora" not in name} == {len(tokens)}


@slow
@pytest.mark.parametrize("family", ["smolvlm", exhaustive_case("gemma4_small")])
def test_full_fine_tuning_matches_transformers_resized_model(tmp_path, family):
    case = Tagged(tmp_path, family)
    history = case.train("run", adding(MANY))
    model, _ = case.resized(MANY)
    for name, weight in model.named_parameters():
        weight.requires_grad &= "audio" not in name  # an export only copies Gemma's audio tower
    assert_same_history(history, train_reference(model.eval(), case.samples("run/hf")))
    assert_same_weights(load_model(tmp_path / "run/hf"), model)


@slow
@pytest.mark.parametrize(
    "settings",
    [
        exhaustive_case((*FROZEN, "trainer.precision=bf16")),
        exhaustive_case((*FROZEN, "trainer.precision=16", "optim.initial_loss_scale=64")),
        (*LORA, "model.quantize=nf4", "trainer.precision=bf16"),
    ],
)
def test_in_half_precision_only_the_new_rows_change(tmp_path, settings):
    case = Tagged(tmp_path, **UNTIED)
    history = case.train("run", adding(MANY), *settings)
    start, ids = case.resized(MANY)
    expected = mean_loss(start, case.samples("run/hf")[:3]).item()
    assert history[0][0] == pytest.approx(expected, rel=0.03)
    for name, table in tables(load_model(tmp_path / "run/hf")).items():
        changed = (table != tables(start)[name]).any(dim=1)
        assert changed.nonzero().flatten().tolist() == ids
        assert 1e-3 < (table - tables(start)[name]).abs().max() < 1e-2


@slow
@pytest.mark.parametrize(
    ("name", "settings", "tokens"),
    [
        ("gemma4_small", "tp=2 pp=2 sp peft=lora", MANY),
        ("gemma4_small", "tp=2 peft=lora", ["<turn|>", *MANY]),
        ("gemma4_small", "dp=2 pp=2 zero peft=lora", MANY),
        ("gemma4_small", "tp=2", MANY),
        ("qwen2_vl", f"dp=2 tp=2 zero {FROZEN[0]}", FEW),
        ("qwen3_vl", f"pp=2 vpp=2 {FROZEN[0]}", MANY),
        ("smolvlm", "cp=2 peft=lora", MANY),
        ("mlp", "tp=2 model.freeze=[vision,decoder]", MANY),
    ],
)
@pytest.mark.exhaustive
def test_every_layout_has_the_gradients_of_one_process(tmp_path, name, settings, tokens):
    data = Tagged(tmp_path, "smolvlm").data
    overrides = [word for word in model_and_data(name) if not word.startswith("data.train=")]
    overrides += [f"data.train={data}", adding(tokens), *layout(settings)]
    assert_like_one_process(make_config(tmp_path, *overrides))


@pytest.mark.exhaustive
@slow
@pytest.mark.parametrize("settings", [LORA, FROZEN, ("seed=0",)])
def test_dpo_starts_at_its_reference_and_resumes_exactly(tmp_path, settings):
    case = Tagged(tmp_path, "smolvlm")
    pairs = write_jsonl(as_pairs([e.record() for e in case.examples]), tmp_path / "pairs.jsonl")
    dpo = adding(MANY), *settings, "objective=dpo", f"data.train={pairs}"
    history = case.train("unbroken", *dpo)
    assert history[0][0] == pytest.approx(0.693147, rel=1e-5) != history[1][0]
    with pytest.raises(AssertionError, match="SIGTERM after step 1"):
        case.train("run", *dpo, inject_fault("Signal", step=1, name="SIGTERM", to="rank"))
    with pytest.raises(AssertionError, match=r"model\.add_tokens: was"):
        case.train("run", *dpo, adding(MANY[::-1]))
    assert case.train("run", *dpo) == history
    ours, unbroken = (
        digests(tmp_path / f"{run}/checkpoints/step-3") for run in ("run", "unbroken")
    )
    assert ours == unbroken


@pytest.mark.exhaustive
@slow
@pytest.mark.parametrize(
    ("first", "start", "second", "trained"),
    [
        (LORA, "first", (*LORA, adding(["<more>"])), ["<more>"]),
        (LORA, "first-adapter-3", ("peft=continue",), MANY),
        (LORA, "first", ("peft=continue",), MANY),
        (LORA, "first-adapter-3", LORA, []),
        (LORA, "first/hf", (*LORA, adding([*FEW, "<more>"])), [*FEW, "<more>"]),
        (FROZEN, "first", (*LORA, adding(["<more>"])), ["<more>"]),
        (
            (*LORA, "peft.parts=[vision]", "peft.train_in_full=[decoder]"),
            *("first-adapter-3", (*LORA, "peft.parts=[vision]"), []),
        ),
    ],
)
def test_a_second_stage_starts_from_the_trained_rows(tmp_path, first, start, second, trained):
    case = Tagged(tmp_path, **UNTIED)
    case.train("first", adding(MANY), *first)
    if "adapter" in start:
        case.adapter("first")
    history = case.train("second", *second, start=start)
    before, after = (load_model(tmp_path / f"{run}/hf") for run in ("first", "second"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "second/hf")
    ids = tokenizer.convert_tokens_to_ids(trained)
    for name, table in tables(before).items():
        changed = (tables(after)[name][: len(table)] != table).any(dim=1)
        assert changed.nonzero().flatten().tolist() == [id_ for id_ in ids if id_ < len(table)]
    # One more output row takes a little of the probability.
    expected = mean_loss(before, case.samples("first/hf")[:3]).item()
    assert history[0][0] == pytest.approx(expected, rel=1e-3 if "<more>" in trained else 1e-5)
    adapted = load_as_advised(tmp_path / "second", tmp_path / "out")
    assert_same_weights(adapted.merge_and_unload(), after)


@slow
@pytest.mark.parametrize(
    ("changes", "tokens"), [(TIED, MANY), exhaustive_case(UNTIED, MANY), exhaustive_case(TIED, FEW)]
)
def test_an_adapter_that_peft_wrote_with_trainable_tokens_is_read(tmp_path, changes, tokens):
    case = Tagged(tmp_path, **changes)
    base, ids = case.resized(tokens)
    indices = dict.fromkeys(tables(base), ids) if changes is UNTIED else ids[::-1]
    settings = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=indices)
    model = peft.get_peft_model(base, settings)
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        weight.data.normal_(std=0.1)
    model.save_pretrained(tmp_path / "adapter")
    result = run_command("export", f"model.pretrained={tmp_path}/adapter", f"out={tmp_path}/out")
    assert result.code == 0, result.err
    assert_same_weights(load_model(tmp_path / "out"), model.merge_and_unload())


@slow
def test_an_adapter_that_lacks_the_output_rows_of_its_new_tokens_is_rejected(tmp_path):
    base, ids = Tagged(tmp_path, **UNTIED).resized(MANY)
    settings = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=ids)
    model = peft.get_peft_model(base, settings)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    result = run_command("export", f"model.pretrained={tmp_path}/adapter", f"out={tmp_path}/out")
    assert result.code == 1 and "lacks rows of lm_head.weight" in result.err


@pytest.mark.parametrize("method", ["summed_loss", "losses", "logits"])
def test_each_loss_has_the_gradients_of_one_table_with_the_rows_in_it(monkeypatch, method):
    monkeypatch.setitem(LOGITS_AT_ONCE, "cpu", 3 * 11)  # several chunks
    gather = "megatron.core.tensor_parallel.gather_from_tensor_model_parallel_region"
    monkeypatch.setattr(gather, lambda logits, group: logits)  # there is no process group
    torch.manual_seed(0)
    ids, tokens, scales = [2, 9, 10], torch.tensor([0, 2, 9, 9, 5, 10, 1]), torch.rand(7)
    table = VocabParallelEmbedding(11, 8, 1, ModelSetup(new_rows=tuple(ids)), softcap=3)
    table.weight.requires_grad_(False).normal_()
    rows = torch.nn.init.normal_(table.new_rows.weight)
    whole = table.weight.index_copy(0, torch.tensor(ids), rows)
    logits = 3 * torch.tanh(whole[tokens] @ whole.T / 3)
    expected = cross_entropy(logits, tokens.roll(1), reduction="none") @ scales
    hidden, targets = table(tokens), tokens.roll(1)
    loss = {
        "summed_loss": lambda: table.summed_loss(hidden, targets, scales),
        "losses": lambda: table.losses(hidden, targets) @ scales,
        "logits": lambda: cross_entropy(table.logits(hidden), targets, reduction="none") @ scales,
    }[method]()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(2 * each, rows) for each in (loss, expected)))


@pytest.mark.exhaustive
def test_grpo_samples_and_trains_the_new_rows_in_parallel(tmp_path):
    grpo = "objective=grpo", "objective.num_generations=4", "objective.max_completion_length=6"
    rewards = "objective.rewards=tests.support.objectives.by_tokens", "objective.beta=0.1"
    case = Tagged(tmp_path, "smolvlm")
    settings = adding(MANY), *LORA, *grpo, *rewards
    history = case.train("run", *settings)
    assert "<loc_" in (tmp_path / "run/sampled.jsonl").read_text() and history[0][1] > 0
    parallel = case.train("parallel", *settings, *layout("tp=2"))
    assert [norm for _, norm in parallel] == pytest.approx([norm for _, norm in history], rel=1e-3)


@pytest.mark.exhaustive
@slow
def test_a_model_learns_to_answer_with_its_new_tags(tmp_path):
    case, answer = Tagged(tmp_path, "smolvlm"), "<cell><loc_79></cell>"
    data = write_jsonl([{"question": "Where?", "answer": answer}] * 3, tmp_path / "one.jsonl")
    (tokens := tmp_path / "tags.txt").write_text("\ufeff" + "\r\n".join(MANY) + "\r\n\r\n")
    recipe = f"data.train={data}", "trainer.max_steps=25", "optim.lr=3e-2", f"data.val={data}"
    case.train("run", f"model.add_tokens={tokens}", *LORA, *recipe, "trainer.val_check_interval=25")
    assert json.loads((tmp_path / "run/val_answers.jsonl").read_text().splitlines()[-1])["right"]
    asked = run_command("generate", f"model.pretrained={tmp_path}/run", "prompt=Where?")
    assert asked.out.strip() == answer, asked.err

    inputs = Inputs(tmp_path / "run/hf")
    prompt = inputs.prompt(Example([("user", ["Where?"]), ("assistant", [""])]))
    generated = load_model(tmp_path / "run/hf").generate(
        **prompt, max_new_tokens=4, do_sample=False
    )
    new_ids = generated[0, prompt["input_ids"].shape[1] :]
    assert inputs.tokenizer.decode(new_ids, skip_special_tokens=True).strip() == answer


@pytest.mark.exhaustive
def test_following_the_advice_for_a_larger_tokenizer_works(tmp_path):
    case = Tagged(tmp_path)
    larger = transformers.AutoTokenizer.from_pretrained(case.source)
    larger.add_tokens(MANY)
    larger.save_pretrained(tmp_path / "larger")
    settings = f"model.tokenizer={tmp_path}/larger", *LORA
    with pytest.raises(AssertionError, match=r"such as '</cell>', list them in model\.add_tokens"):
        case.train("run", *settings)
    assert case.train("run", *settings, adding(MANY)) == case.train("same", *LORA, adding(MANY))
    assert_identical(read_tensors(tmp_path / "run/hf"), read_tensors(tmp_path / "same/hf"))


@pytest.mark.exhaustive
def test_two_stages_in_one_command_resume_without_the_base(tmp_path):
    case = Tagged(tmp_path, "smolvlm")
    case.train("staged", adding(MANY), f"first_stage.{FROZEN[0]}")
    assert load_model(tmp_path / "staged/hf").config.text_config.vocab_size > VOCAB_SIZE

    history = case.train("run", adding(MANY), *FROZEN)
    shutil.rmtree(case.source)
    longer = adding(MANY), *FROZEN, "trainer.max_steps=4", f"model.tokenizer={tmp_path}/run"
    assert case.train("run", *longer, start="run")[:3] == history


@pytest.mark.exhaustive
def test_a_composed_model_exports_its_tokens_and_takes_more(tmp_path):
    case = Tagged(tmp_path, "smolvlm")
    parts = [word for word in model_and_data("mlp") if word.startswith("model")]
    train(tmp_path / "first", *parts, f"data.train={case.data}", adding(MANY), *LORA)
    case.train("second", adding(["<more>"]), *LORA, start="first/hf")
    before, after = (load_model(tmp_path / f"{run}/hf") for run in ("first", "second"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "second/hf")
    assert tokenizer.tokenize("<loc_79><more>") == ["<loc_79>", "<more>"]
    for name, table in tables(after).items():
        assert len(table) == len(tokenizer) and torch.equal(table[:-1], tables(before)[name])


def test_a_random_model_grows_and_the_plan_counts_only_the_new_rows(tmp_path):
    config = make_config(tmp_path, adding(MANY), *FROZEN)
    tokenizer, decoder = load_tokenizer(config.model, config.data), config.model.decoder
    assert decoder.vocab_size == len(tokenizer) > 320
    ids, _ = tokenizer.encode("a<loc_79></cell>")
    assert ids[1:].tolist() == list(config.model.add_token_ids[-2:])
    assert tokenizer.decode_answer(ids.tolist()) == "a<loc_79></cell>"
    (counts,) = stage_parameters(config, plan_stages(config))
    num_tables = 1 if decoder.share_embeddings_and_output_weights else 2
    assert counts.trained == num_tables * len(MANY) * decoder.hidden_size


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.add_tokens=tags.txt", "cannot read tokens from a file tags.txt"),
        ("model.add_tokens=[<a>,<a>]", "lists '<a>' twice"),
        ("model.add_tokens=['<a> ']", "has a space at one end"),
        ("model.add_tokens=[<café>]", "Spell the token in ASCII"),
        ("new_special_tokens=x", "Use model.add_tokens"),
    ],
)
def test_a_mistake_in_the_tokens_is_explained(tmp_path, override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        make_config(tmp_path, override)


@slow
def test_the_ids_are_found_without_importing_torch_or_transformers(tmp_path):
    overrides = ["model=auto", f"model.pretrained={tiny_checkpoint('qwen2_vl', tmp_path)}"]
    script = (
        "import sys; from nemo_vlm.resolve import load_config\n"
        "print(len(load_config(sys.argv[1:], 'plan').model.add_token_ids))\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", script, *overrides, adding(MANY)]
    assert subprocess.check_output(command, text=True) == f"{len(MANY)}\n"
