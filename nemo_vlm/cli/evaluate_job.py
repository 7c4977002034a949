"""The job that each rank of `nemo-vlm-evaluate` runs: generate, score and write the results."""

import gc
import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import zip_longest
from math import isnan
from pathlib import Path

from nemo_vlm.building import make_loader
from nemo_vlm.cli.endpoint_job import UNFINISHED, ask_endpoint
from nemo_vlm.cli.held_out import check_split_fingerprint
from nemo_vlm.config.errors import require
from nemo_vlm.config.files import as_dict
from nemo_vlm.config.progress import progress
from nemo_vlm.config.run import DataConfig, RunConfig
from nemo_vlm.data.conversation import BadSample
from nemo_vlm.data.dataset import Dataset, open_datasets, open_validation
from nemo_vlm.data.encoding.encoder import SampleEncoder, open_encoder
from nemo_vlm.evaluation.answers import Answer
from nemo_vlm.evaluation.confidence import (
    accuracy_by_confidence,
    confidence_keys,
    cutoff_metrics,
    cutoff_table,
    fields_right,
)
from nemo_vlm.evaluation.endpoint.settings import EndpointOptions
from nemo_vlm.evaluation.examples import ScoredExample
from nemo_vlm.evaluation.metrics import MetricTerms, aggregate_scores, partial_credit
from nemo_vlm.evaluation.page import answers_page, comparison_page
from nemo_vlm.evaluation.scoring import (
    CONFIDENCE,
    Difference,
    UserMetric,
    check_bad_fraction,
    differences,
    record_location,
    score_examples,
    user_metrics,
)
from nemo_vlm.generation.session import Session
from nemo_vlm.objectives.runtime.loss import LossInputs, LossTotals, step_loss
from nemo_vlm.parallel.collectives import on_rank_zero, rank_zero_first
from nemo_vlm.parallel.groups import initialize_model_parallel
from nemo_vlm.printable import print_rank_zero
from nemo_vlm.reporting.wandb_sync import print_wandb_sync_hint
from nemo_vlm.run_folder.jsonl import (
    JsonLines,
    SkippedSamples,
    atomic_text_file,
    reporting_write_errors,
)
from nemo_vlm.run_folder.secrets import without_secrets

log = logging.getLogger(__name__)

ScoreTable = dict[str, list[str]]  # the formatted cells of each metric's row


@dataclass(frozen=True)
class ModelResults:
    """One model's loss and generated answers on the validation set."""

    dataset: Dataset
    loss: float | None  # a server gives none
    answers: list[Answer]
    bad_samples: list[BadSample]  # those that could not be decoded or answered


def evaluate(
    config: RunConfig, baseline: RunConfig | None = None, server: EndpointOptions | None = None
) -> None:
    """Evaluates the model or the `server`, and any baseline. Rank 0 writes the results."""
    initialize_model_parallel(config.strategy)
    metrics: list[UserMetric] = []
    on_rank_zero(lambda: metrics.extend(user_metrics(config.metrics)))
    encoder = rank_zero_first(lambda: open_encoder(config))
    dataset = rank_zero_first(lambda: _open_dataset(config, encoder))
    # Fail early if the folder cannot be made.
    on_rank_zero(lambda: _make_folder(Path(config.run_dir)))
    if baseline:
        baseline_encoder = rank_zero_first(lambda: open_encoder(baseline))
        baseline_dataset = rank_zero_first(lambda: _open_dataset(baseline, baseline_encoder))
        dataset, baseline_dataset = (
            dataset.intersection(baseline_dataset),
            baseline_dataset.intersection(dataset),
        )
        check_bad_fraction(config.data, dataset, [])
        require(
            len(dataset),
            "No record of data.val is valid for both models. Evaluate them separately.",
        )
    answered = baseline_answered = None
    names = [run.model.pretrained or "A new model" for run in (config, baseline) if run]
    if server:  # first, as it is the more likely to fail
        answers, bad_samples = on_rank_zero(lambda: ask_endpoint(config, server, dataset))
        answered, names[0] = ModelResults(dataset, None, answers, bad_samples), server.base_url
    if baseline:
        log.info("The baseline, %s:", baseline.model.pretrained)
        baseline_answered = _run_model(baseline, baseline_encoder, baseline_dataset)
        gc.collect()  # keep only one model in memory at a time
        if not server:
            log.info("The model, %s:", config.model.pretrained)
    results = answered or _run_model(config, encoder, dataset)
    subject = f"{' against '.join(names)} on {_describe_data(config.data)}."
    on_rank_zero(lambda: write_report(config, subject, results, baseline_answered, metrics))
    if server:
        on_rank_zero(lambda: Path(config.run_dir, UNFINISHED).unlink(missing_ok=True))


def _open_dataset(config: RunConfig, encoder: SampleEncoder) -> Dataset:
    """Opens `data.val`, or the part of `data.train` that `data.val_fraction` holds out."""
    held_out = open_datasets(config, encoder)[1] if config.data.val_fraction else None
    if held_out is None:
        return open_validation(config, encoder)
    check_split_fingerprint(config.model, config.data, held_out.fingerprint)
    return held_out


def _make_folder(folder: Path) -> None:
    with reporting_write_errors(folder):
        folder.mkdir(exist_ok=True)


def _run_model(config: RunConfig, encoder: SampleEncoder, dataset: Dataset) -> ModelResults:
    """Loads the model, computes its loss on the dataset and generates its answers."""
    session = Session(config, encoder=encoder)
    log.info("Computing the loss of %s samples.", f"{len(dataset):,}")
    loss, undecodable = _mean_loss(session, dataset)
    check_bad_fraction(config.data, dataset, undecodable)
    log.info("Generating their answers.")
    answers, unanswered = session.answer(dataset, config.generation)
    return ModelResults(dataset, loss, answers, [*undecodable, *unanswered])


def write_report(
    config: RunConfig,
    subject: str,
    answered: ModelResults,
    baseline: ModelResults | None,
    metrics: Sequence[UserMetric],
) -> None:
    """Scores the answers, writes the result files, and prints and logs the scores.

    Args:
        config: The evaluation's config. The files are written to its `run_dir`.
        subject: A sentence that names the models and the data, for the top of answers.html.
        answered: The main model's loss and answers.
        baseline: The baseline's loss and answers, if there is a baseline.
        metrics: The user-defined metrics, which are computed besides the built-in ones.
    """
    folder, dataset = Path(config.run_dir), answered.dataset
    models = [answered, baseline] if baseline else [answered]
    examples_by_model = _shared_examples(models)
    examples = examples_by_model[0]
    locations = [dataset.bad_sample(example.answer.index, "") for example in examples]
    labels = [record_location(dataset, example.answer) for example in examples]

    # Write the predictions first: they mark the folder as an evaluation's, and they are kept even
    # if a metric then raises.
    JsonLines(folder / "predictions.jsonl").write(
        map(_prediction_row, examples, locations, *examples_by_model[1:])
    )
    for name in ("metrics.jsonl", "skipped.jsonl", "answers.html"):
        (folder / name).unlink(missing_ok=True)
    skipped = SkippedSamples(folder, already_reported=dataset.bad_samples)
    skipped.add(sample for model in models for sample in model.bad_samples)

    answer_terms = [
        score_examples(model_examples, labels, metrics) for model_examples in examples_by_model
    ]
    results = list(map(_summarize, models, examples_by_model, answer_terms))
    row = {f"val/{name}": value for name, value in results[0].items()}
    table = {name: [_format_score(value)] for name, value in results[0].items()}
    if baseline:
        groups = [dataset.media_groups[example.answer.index] for example in examples]
        # Only per-answer metrics get an interval, so not the loss or the counts.
        metric_names = {name for terms in answer_terms[0] for name in terms}
        shared_names = [name for name in results[0] if name in metric_names and name in results[1]]
        score_differences = differences(shared_names, answer_terms[0], answer_terms[1], groups)
        row, table = _with_baseline(row, table, results[1], score_differences)
    cutoffs = accuracy_by_confidence(examples)
    cutoff_tables = [cutoff_table(name, rows) for name, rows in cutoffs.items()]
    row |= cutoff_metrics(cutoffs)
    JsonLines(folder / "metrics.jsonl").write([row])

    with atomic_text_file(folder / "answers.html") as file:
        if baseline:
            baseline_examples = examples_by_model[1]
            cards = zip(labels, examples, baseline_examples, strict=True)
            gains = list(map(_gain, examples, baseline_examples))
            ranked = list(zip(cards, gains, strict=True))
            file.writelines(comparison_page(subject, table, ranked, cutoff_tables))
            better, worse = sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)
            listed_first = f"the {worse:,} worse and the {better:,} better ones"
        else:
            scores = {name: value for name, (value,) in table.items()}
            labelled = list(zip(labels, examples, strict=True))
            file.writelines(answers_page(subject, scores, labelled, cutoff_tables))
            listed_first = "the wrong ones"
    _send_to_loggers(config, row, examples)

    _print_table(table)
    for confidence_table in cutoff_tables:
        print_rank_zero("")
        _print_table(confidence_table)
    if cut_off := sum(result["cut_off"] for result in results):
        log.warning(
            "%d answer(s) were cut off. Raise generation.max_new_tokens to get them in full.",
            cut_off,
        )
    print_rank_zero(f"\nEvery answer, {listed_first} first: {folder / 'answers.html'}")
    print_wandb_sync_hint(config.run_dir)


def _shared_examples(models: Sequence[ModelResults]) -> list[list[ScoredExample]]:
    """Returns a list of examples for each model, for the samples that every model answered."""
    answers_by_index = [{answer.index: answer for answer in model.answers} for model in models]
    samples = sorted(set(answers_by_index[0]).intersection(*answers_by_index))
    examples: list[list[ScoredExample]] = [[] for _ in models]
    with progress("Reading the questions", len(samples), "records") as advance:
        for sample in samples:
            for model, answers, model_examples in zip(
                models, answers_by_index, examples, strict=True
            ):
                model_examples.append(ScoredExample.from_dataset(model.dataset, answers[sample]))
            advance(1)
    return examples


def _summarize(
    model: ModelResults, examples: list[ScoredExample], answer_terms: list[MetricTerms]
) -> dict[str, float]:
    """Returns one model's loss, metric scores and sample counts."""
    return {
        **({} if model.loss is None else {"loss": model.loss}),
        **aggregate_scores(answer_terms),
        "samples": len(examples),
        "cut_off": sum(example.answer.cut_off for example in examples),
        "skipped": model.dataset.records - len(examples),
    }


def _with_baseline(
    row: dict[str, float],
    table: ScoreTable,
    baseline_scores: dict[str, float],
    score_differences: dict[str, Difference],
) -> tuple[dict[str, float], ScoreTable]:
    """Adds the baseline's scores and the differences to the logged row and the printed table."""
    row = row | {f"baseline/{name}": value for name, value in baseline_scores.items()}
    wide_table = {"": ["model", "baseline", "difference", f"{CONFIDENCE:.0%} interval"]}
    for name, cells in table.items():
        wide_table[name] = [
            *cells,
            _format_score(baseline_scores[name]) if name in baseline_scores else "-",
        ]
    for name, (value, low, high) in score_differences.items():
        row[f"difference/{name}"] = value
        row |= {f"difference_low/{name}": low, f"difference_high/{name}": high}
        wide_table[name] += [f"{value:+.4f}", "-" if isnan(low) else f"{low:+.4f} to {high:+.4f}"]
    return row, wide_table


def _gain(example: ScoredExample, baseline: ScoredExample) -> float:
    """Returns how much better an answer is than the baseline's. A negative value means worse.

    Being right where the other answer is wrong outweighs any difference in partial credit.
    """
    if example.right and baseline.right:
        return 0.0
    return (
        2 * (example.right - baseline.right)
        + partial_credit(example.terms)
        - partial_credit(baseline.terms)
    )


def _format_score(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.4f}"


def _print_table(table: ScoreTable) -> None:
    lines = [[name, *values] for name, values in table.items()]
    widths = [max(map(len, column)) for column in zip_longest(*lines, fillvalue="")]
    for line in lines:
        print_rank_zero("  ".join(map(str.ljust, line, widths)).rstrip())


def _describe_data(data: DataConfig) -> str:
    files = ", ".join(source.path for source in data.val or data.train) or "the digits"
    return files if data.val else f"the held-out part of {files}"


def _prediction_row(
    example: ScoredExample, location: BadSample, baseline: ScoredExample | None = None
) -> dict[str, object]:
    """Returns an example's row of predictions.jsonl."""
    record_id, answer = example.id, example.answer
    row: dict[str, object] = {
        "id": location.line if record_id is None else record_id,
        "prediction": answer.prediction,
        "reference": answer.ground_truth,
        "right": example.right,
        "cut_off": answer.cut_off,
        "file": location.file,
        "line": location.line,
        "images": example.images,
        "videos": example.videos,
        **answer.turns_column,
        **confidence_keys(answer),
    }
    if field_right := fields_right(example):
        row["field_right"] = field_right
    if len(example.truth.references) > 1:
        row["references"] = example.truth.references
    if baseline:
        row |= {"baseline_prediction": baseline.answer.prediction, "baseline_right": baseline.right}
    return row


def _send_to_loggers(
    config: RunConfig, row: dict[str, float], examples: Sequence[ScoredExample]
) -> None:
    """Logs the config and the scores. W&B also gets some examples, the wrong ones first."""
    if config.logger.type == "none":
        return  # without importing Lightning, which takes over a second
    from nemo_vlm.reporting.answers import TABLE_ROWS
    from nemo_vlm.reporting.loggers import make_loggers
    from nemo_vlm.reporting.wandb_logger import SafeWandbLogger

    for logger in make_loggers(config):
        logger.log_hyperparams(as_dict(without_secrets(config)))
        logger.log_metrics(row, 0)
        if isinstance(logger, SafeWandbLogger):
            logger.log_examples(sorted(examples, key=lambda example: example.right)[:TABLE_ROWS], 0)
        logger.finalize("success")


def _mean_loss(session: Session, dataset: Dataset) -> tuple[float, list[BadSample]]:
    """Returns the objective's mean loss over the dataset, and the bad samples."""
    session.model.use_feature_cache()
    totals, objective = LossTotals(), session.config.objective.build()
    with (
        closing(make_loader(dataset, session.encoder, session.config)) as loader,
        progress("Computing the loss", loader.per_epoch, "batches") as advance,
    ):
        for step in loader.steps(0, loader.per_epoch):
            totals += step_loss(session.model, step, loss_inputs=LossInputs(objective))
            advance(1)
    return totals.loss, list(totals.bad_samples)
