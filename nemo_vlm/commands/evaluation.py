"""One rank's part in nemo-vlm-evaluate."""

import logging
from collections.abc import Sequence
from pathlib import Path

from nemo_vlm.building import make_encoder
from nemo_vlm.config.errors import require
from nemo_vlm.config.files import as_dict
from nemo_vlm.config.progress import progress
from nemo_vlm.config.run import DataConfig, RunConfig
from nemo_vlm.data.conversation import Problem
from nemo_vlm.data.dataset import Dataset, open_datasets, open_validation
from nemo_vlm.data.faults import first_causes
from nemo_vlm.inference.answers import Answer
from nemo_vlm.inference.examples import Example
from nemo_vlm.inference.metrics import scores
from nemo_vlm.inference.page import answers_page
from nemo_vlm.inference.session import Session
from nemo_vlm.parallel.collectives import on_rank_zero
from nemo_vlm.parallel.groups import initialize_model_parallel
from nemo_vlm.reporting.answers import TABLE_ROWS
from nemo_vlm.reporting.loggers import make_logger
from nemo_vlm.reporting.terminal import say, sync_hint
from nemo_vlm.reporting.wandb_logger import SafeWandbLogger
from nemo_vlm.run_folder.jsonl import JsonLines, SkippedSamples, replacing, writing
from nemo_vlm.run_folder.secrets import without_secrets

log = logging.getLogger(__name__)


def evaluate(config: RunConfig) -> None:
    initialize_model_parallel(config)
    dataset = _open(config)
    session = Session(config)
    log.info("Computing the loss of %s samples.", f"{len(dataset):,}")
    loss, undecodable = session.loss(dataset)
    _refuse_too_many(config, dataset, undecodable)
    log.info("Generating their answers.")
    answers, unanswered = session.answer(dataset, config.generation)
    on_rank_zero(lambda: _report(config, dataset, loss, answers, [*undecodable, *unanswered]))


def _open(config: RunConfig) -> Dataset:
    """Opens the validation data. Rank 0 indexes it, and the others read that from the cache."""
    encoder, opened = make_encoder(config), []

    def validation() -> Dataset:
        held_out = open_datasets(config, encoder)[1] if config.data.val_fraction else None
        return open_validation(config, encoder) if held_out is None else held_out

    def first() -> None:
        opened.append(validation())
        with writing(Path(config.run_dir)):  # a folder that cannot be made shows before the work
            Path(config.run_dir).mkdir(exist_ok=True)

    on_rank_zero(first)
    return opened[0] if opened else validation()


def _refuse_too_many(config: RunConfig, dataset: Dataset, undecodable: list[Problem]) -> None:
    problems = [*dataset.problems, *undecodable]
    require(
        len(problems) / dataset.records <= config.data.max_bad_fraction,
        f"{len(problems):,} of the {dataset.records:,} records of data.val are bad, more than "
        f"data.max_bad_fraction={config.data.max_bad_fraction:g}:\n{first_causes(problems)}\n"
        "Mend them, or raise data.max_bad_fraction.",
    )


def _report(
    config: RunConfig, dataset: Dataset, loss: float, answers: list[Answer], bad: list[Problem]
) -> None:
    folder = Path(config.run_dir)
    examples = []
    with progress("Reading the questions", len(answers), "records") as advance:
        for answer in answers:
            examples.append(Example(dataset[answer.index], answer))
            advance(1)
    places = [dataset.problem(answer.index, "") for answer in answers]
    pairs = [(answer.prediction, answer.reference or "") for answer in answers]
    counts = {
        "samples": len(answers),
        "cut_off": sum(answer.cut_off for answer in answers),
        "skipped": dataset.records - len(answers),
    }
    results = {"loss": loss, **scores(pairs)}
    row = {f"val/{name}": value for name, value in (results | counts).items()}

    # Predictions first: they mark the folder as an evaluation's.
    JsonLines(folder / "predictions.jsonl").write(map(_prediction, examples, places))
    JsonLines(folder / "metrics.jsonl").write([row])
    (folder / "skipped.jsonl").unlink(missing_ok=True)
    SkippedSamples(folder, warned_of=dataset.problems).add(bad)

    shown = {name: f"{value:.4f}" for name, value in results.items()}
    shown |= {name: f"{count:,}" for name, count in counts.items()}
    labels = [f"{Path(place.file).name}, line {place.line}" for place in places]
    with replacing(folder / "answers.html") as file:
        subject = f"{config.model.pretrained or 'A new model'} on {_data_in_words(config.data)}."
        file.write(answers_page(subject, shown, list(zip(labels, examples, strict=True))))
    _log(config, row, examples)

    for name, value in shown.items():
        say(f"{name:<{max(map(len, shown))}}  {value}")
    if counts["cut_off"]:
        log.warning(
            "%d answer(s) were cut off. Raise generation.max_new_tokens to read them whole.",
            counts["cut_off"],
        )
    say(f"\nEvery answer, the wrong ones first: {folder / 'answers.html'}")
    sync_hint(config)


def _data_in_words(data: DataConfig) -> str:
    files = ", ".join(source.path for source in data.val or data.train) or "the digits"
    return files if data.val else f"the held-out part of {files}"


def _prediction(example: Example, place: Problem) -> dict[str, object]:
    own_id, answer = example.conversation.id, example.answer
    return {
        "id": place.line if own_id is None else own_id,
        "prediction": answer.prediction,
        "reference": answer.reference,
        "right": example.right,
        "cut_off": answer.cut_off,
        "file": place.file,
        "line": place.line,
        "images": example.images,
        "videos": example.videos,
    }


def _log(config: RunConfig, row: dict[str, float], examples: Sequence[Example]) -> None:
    if logger := make_logger(config):
        logger.log_hyperparams(as_dict(without_secrets(config)))
        logger.log_metrics(row, 0)
        if isinstance(logger, SafeWandbLogger):
            logger.log_examples(sorted(examples, key=lambda e: e.right)[:TABLE_ROWS], 0)
        logger.finalize("success")
