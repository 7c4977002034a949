"""User-defined objectives. examples/focal_loss.py uses every feature of the interface."""

from contextlib import closing
from pathlib import Path

import pytest
import torch

from nemo_vlm.building import load_model, make_loader
from nemo_vlm.config.errors import UserError
from nemo_vlm.data.dataset import open_datasets
from nemo_vlm.data.encoding.encoder import SampleEncoder, open_encoder
from nemo_vlm.models.native.model import NativeModel
from nemo_vlm.nn import embedding
from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.objectives import SFT
from nemo_vlm.objectives.runtime.loss import LossTotals, _term_values, step_loss
from nemo_vlm.objectives.runtime.runner import ObjectiveRunner
from nemo_vlm.parallel.groups import ProcessGroups
from tests.support import reference
from tests.support.commands import run_command
from tests.support.config import make_config
from tests.support.layouts import (
    assert_agree,
    examples_of,
    layout,
    model_and_data,
    tiny_config,
    traced,
    traced_in_one_process,
)
from tests.support.ranks import run_ranks
from tests.support.records import write_lines

FOCAL = (
    "objective=custom objective._target_=examples.focal_loss.FocalLoss "
    "objective.gamma=3 objective.z_weight=0.02"
)
WEIGHTS = [0.5, 2, None, 1.5, 0, 3, 1, 0.25, None]


class Weighted(SFT):
    """An objective with one loss, no use of the logits, and a field with no default."""

    fields = {"Weight": float}  # noqa: RUF012

    def sums(self, record, log_probs):
        return {"loss": record.fields["Weight"] * super().sums(record, log_probs)["loss"]}

    def counts(self, record):
        return {"loss": record.fields["Weight"] * super().counts(record)["loss"]}


class Unfused(SFT):
    pass


def target(name):
    return f"objective._target_={__name__}.{name}"


def weighted_records(model):
    return [e.record() | {"weight": w} for e, w in zip(examples_of(model), WEIGHTS, strict=True)]


def data(path, records):
    write_lines(path, records)
    return f"data.train={path}"


@pytest.fixture(autouse=True)
def _few_logits_at_once(monkeypatch):
    monkeypatch.setitem(embedding.LOGITS_AT_ONCE, "cpu", 2000)


def plain_terms(model, batch):
    """Computes the example's terms with transformers, from (inputs, weight) pairs."""
    focal, weights, squares, right = 0, 0, [], []
    for inputs, weight in batch:
        inputs, weight = dict(inputs), 1 if weight is None else weight
        labels = inputs.pop("labels")[0, 1:]
        logits, is_label = model(**inputs, use_cache=False).logits[0, :-1], labels != -100
        turns = (~is_label).cumsum(0)
        for turn in turns[is_label].unique():
            rows = is_label & (turns == turn)
            loss = torch.nn.functional.cross_entropy(logits[rows], labels[rows])
            focal, weights = focal + weight * (1 - (-loss).exp()) ** 3 * loss, weights + weight
        squares.append(logits[is_label].logsumexp(-1) ** 2)
        right.append((logits.argmax(-1) == labels)[is_label].float())
    return {
        "focal_loss": focal / weights,
        "z_loss": 0.02 * torch.cat(squares).mean(),
        "token_accuracy": torch.cat(right).mean(),
    }


def plain_loss(model, batch):
    terms = plain_terms(model, batch)
    return terms["focal_loss"] + terms["z_loss"]


def in_transformers(name):
    source = model_and_data(name)[1].partition("=")[2]
    inputs = map(reference.Inputs(source).supervised, examples_of(name))
    return reference.load_model(source), list(zip(inputs, WEIGHTS, strict=True))


@pytest.mark.slow
def test_the_example_matches_a_plain_transformers_implementation(tmp_path):
    model, samples = in_transformers("qwen2_vl")
    expected = reference.train_reference(model, samples, plain_loss)
    records = data(tmp_path / "train.jsonl", weighted_records("qwen2_vl"))
    ours = reference.train(
        tmp_path / "run", *model_and_data("qwen2_vl")[:2], records, *FOCAL.split()
    )
    reference.assert_same_history(ours, expected)
    reference.assert_same_weights(reference.load_model(tmp_path / "run/hf"), model)


@pytest.mark.slow
def test_validation_divides_each_term_by_its_count_over_all_steps(tmp_path):
    def validate(config):
        encoder, model = SampleEncoder(config), load_model(config)
        with closing(make_loader(open_datasets(config, encoder)[0], encoder, config)) as loader:
            totals = sum((step_loss(model, step) for step in loader.steps(0, 3)), LossTotals())
        return totals.metrics | {"loss": totals.loss}

    with torch.no_grad():
        expected = {k: float(v) for k, v in plain_terms(*in_transformers("qwen2_vl")).items()}
    expected["loss"] = expected["focal_loss"] + expected["z_loss"]
    records = data(tmp_path / "train.jsonl", weighted_records("qwen2_vl"))
    actual = run_ranks(tiny_config(tmp_path, "qwen2_vl", f"pp=2 {FOCAL} {records}"), validate)
    assert actual == [pytest.approx(expected, rel=1e-4)] * 2


@pytest.mark.slow
def test_the_example_passes_verify_where_records_share_a_prefix(tmp_path):
    records = weighted_records("qwen3_vl")
    records[1] = records[0] | {"weight": 4}
    settings = f"tp=2 sp cp=2 {FOCAL} {data(tmp_path / 'train.jsonl', records)}"
    result = run_command("verify", *model_and_data("qwen3_vl"), *layout(settings))
    assert result.code == 0 and "OK" in result.out, result.out + result.err


@pytest.mark.slow
def test_an_unfused_sft_subclass_gives_the_fused_gradients(tmp_path):
    ours = traced(tiny_config(tmp_path, "smolvlm", f"tp=2 {target('Unfused')}"), tmp_path / "ours")
    assert_agree(ours, traced_in_one_process(tiny_config(tmp_path, "smolvlm")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "settings"),
    [
        pytest.param(FOCAL, "dp=2 pp=2 vpp=2 zero", id="two losses"),
        pytest.param(target("Weighted"), "cp=2", id="one loss"),
        pytest.param(FOCAL, "tp=2 cp=2", id="two losses, tp", marks=pytest.mark.exhaustive),
    ],
)
def test_an_undecodable_sample_is_left_out_of_sums_and_counts(tmp_path, objective, settings):
    records = weighted_records("qwen3_vl")
    whole = Path(records[8]["images"][0]).read_bytes()
    (tmp_path / "cut.png").write_bytes(whole[: len(whole) // 2])  # its header still reads
    good = [records[1], records[5], records[7]]
    bad = records[8] | {"images": [str(tmp_path / "cut.png")], "weight": 5}
    with_bad = f"{data(tmp_path / 'bad.jsonl', [*good, bad])} data.max_bad_fraction=0.5"
    ours = tiny_config(tmp_path, "qwen3_vl", f"{settings} {objective} {with_bad}")
    plain = tiny_config(tmp_path, "qwen3_vl", f"{objective} {data(tmp_path / 'good.jsonl', good)}")
    assert_agree(traced(ours, tmp_path / "ours"), traced_in_one_process(plain))


def test_declared_fields_count_as_read_and_missing_or_invalid_ones_are_bad(tmp_path, caplog):
    table = tmp_path / "train.csv"
    table.write_text("question,answer,WEIGHT\na,b,0.5\nc,d,\ne,f,heavy\n")

    def opened(*overrides):
        config = make_config(tmp_path, f"data.train={table}", "data.max_bad_fraction=1", *overrides)
        encoder = SampleEncoder(config)
        return encoder, open_datasets(config, encoder)[0]

    with pytest.raises(UserError, match=r"keys are not read:\n  weight"):
        opened()
    encoder, dataset = opened(target("Weighted"))  # the first call's index is still cached
    assert "keys are not read" not in caplog.text
    assert len(dataset) == 1 and encoder.encode(dataset[0]).fields == {"Weight": 0.5}
    missing, wrong = (problem.cause for problem in dataset.bad_samples)
    assert "Weight, which the record does not have" in missing and "'heavy'" in wrong


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["_target_=nowhere.Loss"], "No module named 'nowhere'. Its module must be on PYTHONPATH"),
        (["_target_=torch.nn.MSELoss"], "is not a nemo_vlm.Objective"),
        (["_target_=nemo_vlm.objectives.base.Objective"], "abstract method '?sums"),
        (["_target_=examples.focal_loss.FocalLoss", "gama=1"], "keyword argument 'gama'"),
    ],
)
def test_an_invalid_objective_class_is_rejected(tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        make_config(
            tmp_path, *(f"objective.{override}" for override in overrides)
        ).objective.build()


@pytest.mark.parametrize("returned", [torch.ones(()), {"nll": 1}, {"loss": torch.ones(3)}])
def test_sums_must_return_one_scalar_per_term(returned):
    with pytest.raises(UserError, match=r"SFT.sums must return .* \['loss'\]"):
        _term_values(SFT(), "sums", returned)


@pytest.mark.parametrize("returned", [torch.ones(3), {"z": torch.ones(())}, {"z": 1.0}])
def test_per_token_must_return_one_value_per_token(returned, monkeypatch):
    table = embedding.VocabParallelEmbedding(5, 4, 1.0, ModelSetup())
    monkeypatch.setattr(table, "_gathered_logits", lambda rows: rows)  # It needs a process group.
    with pytest.raises(UserError, match="per_token must return"):
        table.token_log_probs(
            torch.ones(3, 4), torch.zeros(3, dtype=torch.long), lambda *_: returned
        )


class WithWeights(SFT):
    def __init__(self, head=False, scale=False):
        self.head = torch.nn.Linear(1, 1).requires_grad_(head)
        self.scale = torch.nn.Parameter(torch.ones(()), requires_grad=scale)


@pytest.mark.parametrize("name", ["head", "scale"])
def test_an_objective_may_hold_only_frozen_weights(tmp_path, name):
    def built(*overrides):
        config = make_config(tmp_path, target("WithWeights"), *overrides)
        model = NativeModel(config, ProcessGroups())
        return ObjectiveRunner(model, open_encoder(config), None).objective

    assert isinstance(built(), WithWeights)
    with pytest.raises(UserError, match="neither trained nor saved"):
        built(f"objective.{name}=true")
