"""Collects a server's answers to a dataset for `nemo-vlm-evaluate`, and keeps each as it comes."""

import asyncio
import hashlib
import json
import logging
import shlex
from collections.abc import Iterator
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path

from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.progress import Advance, progress
from nemo_vlm.config.run import RunConfig
from nemo_vlm.data.conversation import BadSample, Box, Conversation, SampleError
from nemo_vlm.data.dataset import Dataset
from nemo_vlm.data.encoding.encoder import open_encoder
from nemo_vlm.evaluation.answers import Answer
from nemo_vlm.evaluation.endpoint.chat import question_fields, read_completion, sampling_fields
from nemo_vlm.evaluation.endpoint.client import Client, Completion
from nemo_vlm.evaluation.endpoint.settings import EndpointOptions
from nemo_vlm.evaluation.final_answer import after_reasoning
from nemo_vlm.evaluation.scoring import check_bad_fraction
from nemo_vlm.generation.answering import scored_max_new_tokens
from nemo_vlm.nn.weights import derived_seed
from nemo_vlm.printable import printable
from nemo_vlm.run_folder.jsonl import JsonLines

log = logging.getLogger(__name__)

# Holds the answers of an unfinished evaluation. It is removed at the end, because the next
# evaluation of the same address may be of another model.
UNFINISHED = "unfinished.jsonl"


def ask_endpoint(
    config: RunConfig, options: EndpointOptions, dataset: Dataset
) -> tuple[list[Answer], list[BadSample]]:
    """Returns the server's answers in the dataset's order, and the samples that got none.

    A request that an unfinished evaluation in `run_dir` has an answer to is not sent again.
    """
    job = _Job(config, options, dataset)
    try:
        asyncio.run(job.run())
    except UserError as error:
        if not job.saved:
            raise
        raise UserError(
            f"{error}\n{len(job.saved):,} answers are saved. To go on, run the same command with "
            f"{shlex.quote(f'run_dir={config.run_dir}')}"
        ) from None
    answers = sorted(job.answers, key=lambda answer: answer.index)
    finished = (answer.prediction for answer in answers if not answer.cut_off)
    if config.generation.json_schema and not all(map(_is_json, finished)):
        log.warning("Some answers are not JSON, so the server ignores generation.json_schema.")
    return answers, job.bad_samples


def _has_boxes(conversation: Conversation) -> bool:
    turns = filter(None, (*conversation.turns, conversation.solution))
    return any(isinstance(part, Box) for turn in turns for part in turn.parts)


def _is_json(prediction: str) -> bool:
    try:
        json.loads(after_reasoning(prediction))
    except (ValueError, RecursionError):
        return False
    return True


class _Job:
    """Asks about every sample, several at a time.

    Attributes:
        saved: Every completion in the `UNFINISHED` file, by the hash of its request.
    """

    def __init__(self, config: RunConfig, options: EndpointOptions, dataset: Dataset) -> None:
        self.answers: list[Answer] = []
        self.bad_samples: list[BadSample] = []
        self._config, self._options, self._dataset = config, options, dataset
        self._encoder = open_encoder(config)
        self._error: UserError | None = None
        self._file = JsonLines(Path(config.run_dir, UNFINISHED))
        if rows := list(self._file.read()):
            log.info("Reusing the answers in %s to requests that are the same.", self._file.path)
        if self._file.path.exists():
            self._file.write(rows)  # drops a half-written last line
        self.saved = {row["request"]: Completion(*row["completion"]) for row in rows}
        self._prompts = dict(self._read_prompts())
        truths = (truth for truth, _ in self._prompts.values() if truth)
        tokenizer = self._encoder.tokenizer
        longest = max((len(tokenizer.encode(tokenizer.escape(t))[0]) for t in truths), default=0)
        self._default_limit = scored_max_new_tokens(longest, tokenizer)

    def _read_prompts(self) -> Iterator[tuple[int, tuple[str | None, int]]]:
        """Yields each sample's index, with its ground truth and the length of its prompt."""
        with progress("Reading the questions", len(self._dataset), "records") as advance:
            for index in range(len(self._dataset)):
                try:
                    conversation = self._dataset[index]
                    require(
                        self._config.model.pretrained or not _has_boxes(conversation),
                        "Each model writes boxes in units of its own. Add model.pretrained= with "
                        "the model that is served. Its weights are not loaded.",
                    )
                    prompt = self._encoder.prompt(conversation)
                    yield index, (prompt.ground_truth, len(prompt))
                except SampleError as error:
                    self._skip(index, error)
                advance(1)

    async def run(self) -> None:
        """Asks until every sample is done. After an error, it waits for the requests under way."""
        pending = iter(self._prompts)
        async with aclosing(Client(self._options)) as client:
            model = await client.model_name()
            log.info("Asking %s at %s.", printable(model), self._options.base_url)
            with progress("Answering", len(self._prompts), "answers") as advance:
                workers = range(min(self._options.endpoint_concurrency, len(self._prompts)))
                await asyncio.gather(
                    *(self._work(client, model, pending, advance) for _ in workers)
                )
        if self._error:
            raise self._error

    async def _work(
        self, client: Client, model: str, pending: Iterator[int], advance: Advance
    ) -> None:
        """Answers pending samples one at a time, until there are none or any worker has failed."""
        try:
            while not self._error and (index := next(pending, None)) is not None:
                try:
                    self.answers.append(await self._answer(client, model, index))
                except SampleError as error:
                    self._skip(index, error)
                advance(1)
        except UserError as error:
            self._error = self._error or error

    async def _answer(self, client: Client, model: str, index: int) -> Answer:
        body = self._request(model, index)
        key = hashlib.sha256(f"{self._options.base_url} {index} ".encode() + body).hexdigest()
        if key not in self.saved:
            completion = await client.complete(body)
            self._file.append([{"request": key, "completion": completion}])
            self.saved[key] = completion
        prediction, is_cut_off = read_completion(self.saved[key], self._config.generation.stop)
        return Answer(index, prediction, self._prompts[index][0], is_cut_off)

    def _request(self, model: str, index: int) -> bytes:
        """Returns the body of a sample's request, or raises `SampleError`."""
        data, settings = self._config.data, self._config.generation
        if not settings.max_new_tokens:  # a server rejects a request that could exceed its length
            room = max(data.seq_length - self._prompts[index][1], 1)
            settings = replace(settings, max_new_tokens=min(self._default_limit, room))
        request = {"model": model, **sampling_fields(settings)}
        request |= question_fields(self._dataset[index], self._encoder.plain_text)
        if settings.temperature:
            request["seed"] = derived_seed(self._config.seed, index) % 2**31
        if data.chat_template_kwargs:
            request["chat_template_kwargs"] = data.chat_template_kwargs
        return json.dumps(request).encode()

    def _skip(self, index: int, error: SampleError) -> None:
        """Records a bad sample, and raises a `UserError` as soon as there are too many."""
        self.bad_samples.append(self._dataset.bad_sample(index, str(error)))
        check_bad_fraction(self._config.data, self._dataset, self.bad_samples)
