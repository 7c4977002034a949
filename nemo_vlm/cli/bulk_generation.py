"""The job that each rank of `nemo-vlm-generate` runs to answer a whole file or folder."""

import logging
import time
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from nemo_vlm.building import make_loader
from nemo_vlm.checkpoint.hf.load import fingerprint
from nemo_vlm.config.progress import progress
from nemo_vlm.config.run import DataSource, QuestionsConfig, RunConfig
from nemo_vlm.config.tools import LIMIT_KEYS, TOOL_KEYS
from nemo_vlm.data.dataset import Dataset, open_cache, open_validation
from nemo_vlm.data.encoding.encoder import SampleEncoder, open_encoder
from nemo_vlm.data.readers.in_memory import write_records
from nemo_vlm.data.readers.sources import media_records
from nemo_vlm.generation.answering import answer_steps, default_max_new_tokens
from nemo_vlm.generation.session import Session
from nemo_vlm.parallel.collectives import any_rank, on_rank_zero, rank_zero_first
from nemo_vlm.parallel.groups import initialize_model_parallel
from nemo_vlm.printable import print_rank_zero
from nemo_vlm.run_folder.answer_file import AnswerFile, is_answer_file

log = logging.getLogger(__name__)

# Answers are gathered and written after each round of batches. The last answers of a round decode
# in a small, inefficient batch, so rounds double in length until they take this long. This is also
# about how much work is lost if the command is killed.
_ROUND_SECONDS = 10.0
# The `data.*` settings that change what the model is asked.
_PROMPT_DATA_KEYS = (
    *("prompt", "system", "chat_template", "chat_template_kwargs", "media_root", "encoding"),
    *("box_units", "box_format", "fps", "max_frames", "video_sampling", "format"),
)


def generate_answers(config: RunConfig, out: Path) -> None:
    """Writes an answer for every record of `data.val` to `out`, resuming a partly written file."""
    initialize_model_parallel(config.strategy)
    config = replace(config, data=replace(QuestionsConfig(**vars(config.data)), split_turns=False))
    encoder = rank_zero_first(partial(open_encoder, config))
    max_new_tokens = config.generation.max_new_tokens or default_max_new_tokens(encoder.tokenizer)
    config = replace(config, generation=replace(config.generation, max_new_tokens=max_new_tokens))
    dataset = rank_zero_first(partial(_open_dataset, config, encoder, out))
    with closing(AnswerFile(out, dataset)) as file:
        num_done = on_rank_zero(lambda: file.open(_job_identity(config, dataset)))
        if num_done < len(dataset):
            if num_done:
                log.info("Resuming after the %s answers in %s.", f"{file.rows:,}", out)
            _answer_remaining(Session(config, encoder=encoder), dataset, file, num_done)
    print_rank_zero(f"{out} has {file.rows:,} answers, of {dataset.records:,} records.")
    if file.cut_off:
        log.warning(
            '%s answer(s) reached generation.max_new_tokens=%d, and have "cut_off": true.',
            *(f"{file.cut_off:,}", max_new_tokens),
        )
    if file.skipped.exists():
        print_rank_zero(f"{file.skipped} lists the bad samples.")


def _open_dataset(config: RunConfig, encoder: SampleEncoder, out: Path) -> Dataset:
    """Opens `data.val`. In a folder or glob of images and videos, each file becomes a record."""

    def as_records(source: DataSource) -> DataSource:
        """Replaces a source of bare images or videos with a cached file of records."""
        if not (records := media_records(source.path, config.data, leave_out=is_answer_file)):
            return source
        return replace(
            source, path=str(write_records(records, "val", open_cache(config.cache_dir)))
        )

    data = replace(config.data, val=tuple(map(as_records, config.data.val)))
    return open_validation(replace(config, data=data), encoder, leave_out=[out])


def _job_identity(config: RunConfig, dataset: Dataset) -> dict[str, Any]:
    """Returns everything that determines the answers.

    It is stored beside the output file and compared on resume, so that one file never mixes the
    answers of two models or settings.
    """
    columns = asdict(config.data.columns)
    del columns["inherited"]
    generation = asdict(config.generation)
    for key in LIMIT_KEYS if config.tools else TOOL_KEYS:
        del generation[key]
    return {
        "the model's weights": fingerprint(config.model),
        "model.quantize": config.model.quantize,
        "model.quantize_parts": sorted(config.model.quantize_parts or ()),
        "model.int8_parts": sorted(config.model.int8_parts or ()),
        "model.merge_adapters": config.model.merge_adapters,
        **{f"data.columns.{key}": name for key, name in columns.items()},
        "the records": dataset.fingerprint,
        "the sizes of the images and texts": dataset.sizes_fingerprint,
        **{f"data.{key}": getattr(config.data, key) for key in _PROMPT_DATA_KEYS},
        **{f"generation.{key}": value for key, value in generation.items()},
        "seed": config.seed,
    }


def _answer_remaining(session: Session, dataset: Dataset, file: AnswerFile, num_done: int) -> None:
    """Answers the samples after the first `num_done`, and appends them to `file` in rounds."""
    config = session.config
    session.model.use_feature_cache(dataset.recurring)
    prompts = make_loader(dataset, session.encoder, config, prompts=True)
    batch_size, tokenizer = config.data.global_batch_size, session.encoder.tokenizer
    tools = session.tools.on(dataset) if session.tools else None
    next_step, round_steps = num_done // batch_size, 1
    steps = prompts.steps(next_step, prompts.per_epoch)
    remaining = len(dataset) - next_step * batch_size
    with closing(prompts), progress("Answering", remaining, "answers") as advance:
        while next_step < prompts.per_epoch:
            started_at = time.monotonic()
            round_batches = islice(steps, round_steps)
            answers, bad_samples = answer_steps(
                session.model, round_batches, tokenizer, config.generation, tools=tools
            )
            new_answers = [answer for answer in answers if answer.index >= num_done]
            on_rank_zero(partial(file.add, new_answers, bad_samples))
            advance(round_steps * batch_size)
            next_step += round_steps
            if not any_rank(time.monotonic() - started_at > _ROUND_SECONDS):
                round_steps *= 2
    session.model.flush_features()
