"""Generates answers that call tools: each call pauses its answer, and the results continue it."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import TypeVar

import numpy as np
import torch.distributed as dist

from nemo_vlm.building import with_pack_length
from nemo_vlm.config.run import GenerationConfig
from nemo_vlm.data.augment.function import seeded_globals
from nemo_vlm.data.batching.pack import Pack, shard_rows
from nemo_vlm.data.batching.packing import pack, shares_prefixes
from nemo_vlm.data.batching.pixels import list_media
from nemo_vlm.data.columns import RecordColumns
from nemo_vlm.data.conversation import BadSample, Conversation, Image, SampleError
from nemo_vlm.data.dataset import Dataset
from nemo_vlm.data.encoding.branches import extended, text_sample
from nemo_vlm.data.encoding.encoder import SampleEncoder
from nemo_vlm.data.encoding.sample import Sample
from nemo_vlm.data.encoding.tool_calls import CallParser
from nemo_vlm.generation.loop import Prompts, generate_all
from nemo_vlm.generation.sampling import SamplingOptions
from nemo_vlm.generation.slots import Continuation, Pause
from nemo_vlm.models.interface import VisionLanguageModel
from nemo_vlm.nn.weights import derived_seed
from nemo_vlm.tools.episode import Episode, SampledTurn, with_observation
from nemo_vlm.tools.results import TOO_LONG, Parts, ToolResult
from nemo_vlm.tools.toolbox import Actor, Toolbox

T = TypeVar("T")
Key = tuple[int, int]  # an answer's `index` and `copy`
Records = Dataset | Mapping[int, Conversation]

_OPENING_TOKENS = 16  # enough of the end of a reply to show whether it opens the reasoning


class ToolRunner:
    """Holds a model's tools. Only the first rank of each replica runs them.

    Args:
        model: The model.
        encoder: The run's sample encoder, which must have tools.
    """

    def __init__(self, model: VisionLanguageModel, encoder: SampleEncoder) -> None:
        config, groups = model.run, model.groups
        assert encoder.tools and config.tools
        self.model, self.encoder, self.settings = model, encoder, config.tools
        self.parser = CallParser(encoder.tokenizer, encoder.tools.schemas)
        self.toolbox = None
        if groups.tensor_and_context.rank() == groups.pipeline.rank() == 0:
            self.toolbox = Toolbox(encoder.tools, config.tools, config.data, encoder.rules)
        self.held: list[Actor] = []  # of finished episodes, whose rewards may still be read
        self._has_warned = False

    @classmethod
    def for_run(cls, model: VisionLanguageModel, encoder: SampleEncoder) -> "ToolRunner | None":
        """Returns the runner of the run's tools, or None if it has none."""
        return cls(model, encoder) if encoder.tools else None

    def on(self, records: Records, keeps_environments: bool = False) -> "ToolUse":
        """Returns a `ToolUse` for answering these records."""
        return ToolUse(self, records, keeps_environments)

    def release_environments(self) -> None:
        """Lets new episodes reuse the environments of those that have finished."""
        while self.toolbox and self.held:
            self.toolbox.release(self.held.pop())

    def warn_of_length(self) -> None:
        """Warns, once, that a result did not fit in its answer."""
        is_rollout = self.model.run.objective.requirements.rollouts
        if self.toolbox and not self._has_warned:
            self._has_warned = True
            logging.getLogger(__name__).warning(
                "A tool's result passed %s, which counts results and their images too. The model "
                "gets an error instead. Raise it if that happens often.",
                "objective.max_completion_length" if is_rollout else "generation.max_new_tokens",
            )

    def on_first_rank(self, function: Callable[[Toolbox], T]) -> T:
        """Calls `function` on the replica's first rank, and returns its result on all its ranks."""
        groups, values = self.model.groups, [self.toolbox and function(self.toolbox)]
        if groups.tensor_and_context.size() > 1 and groups.pipeline.rank() == 0:
            dist.broadcast_object_list(values, group=groups.tensor_and_context, group_src=0)
        if groups.pipeline.size() > 1:
            dist.broadcast_object_list(values, group=groups.pipeline, group_src=0)
        return values[0]  # type: ignore[return-value]


class ToolUse:
    """Answers some records with tools. It is the generation loop's `Responder`.

    Args:
        runner: The tools.
        records: What the prompts' indexes refer to.
        keeps_environments: Whether a finished episode keeps its environment for the rewards, until
            `ToolRunner.release_environments`.

    Attributes:
        failures: Why a record got no answers or too few, by its index.
    """

    def __init__(self, runner: ToolRunner, records: Records, keeps_environments: bool) -> None:
        self._runner, self._keeps_environments = runner, keeps_environments
        self._encoder, self._tokenizer = runner.encoder, runner.encoder.tokenizer
        self._records = records
        self._read = lru_cache(maxsize=64)(records.__getitem__)
        self._episodes: dict[Key, Episode] = {}
        self._actors: dict[Key, Actor] = {}
        self._calls: dict[Key, Future[list[ToolResult]]] = {}
        self.failures: dict[int, str] = {}

    def generate_all(
        self,
        model: VisionLanguageModel,
        batches: Iterable[Prompts],
        stop_ids: Sequence[int],
        settings: GenerationConfig,
        batch_size: int,
        options: SamplingOptions,
    ) -> Iterator[Continuation]:
        """Works like the loop's `generate_all`, and gives each continuation its `episode`."""
        if self._runner.settings.environment:  # each rollout then has a prompt of its own
            started = (self._start(packs, options) for packs, _ in batches)
            batches = list(started) if isinstance(batches, list) else started
            loop_options = options._replace(copies=1)
        else:
            loop_options = options
        for answer in generate_all(
            model, batches, stop_ids, settings, batch_size, loop_options, self
        ):
            key = answer.index, answer.copy
            if answer.stop is None:  # the loop asks `pauses` only at a stop token
                self._add_turn(answer)
            episode = self._episodes.pop(key)
            if actor := self._actors.pop(key, None):
                self._runner.held.append(actor)
            if not self._keeps_environments:
                self._runner.release_environments()
            is_out_of_room = bool(episode.turns[-1].results)
            yield replace(answer, stop=None if is_out_of_room else answer.stop, episode=episode)

    def bad_samples(self) -> list[BadSample]:
        """Returns the `failures` so far with their files and lines, and forgets them."""
        assert isinstance(self._records, Dataset)
        failures, self.failures = self.failures, {}
        return [self._records.bad_sample(*failure) for failure in failures.items()]

    def pauses(self, pause: Pause) -> bool:
        """Parses a turn, and starts its calls. Returns whether it has any that may run."""
        key, runner = (pause.answer.index, pause.answer.copy), self._runner
        episode = self._add_turn(pause.answer)
        calls = episode.turns[-1].message.get("tool_calls")
        if not calls or len(episode.turns) > (
            runner.settings.max_tool_calling_iterations or np.inf
        ):
            return False
        if runner.toolbox:
            if key not in self._actors:
                self._actors[key] = runner.toolbox.acquire()
            images = self._images(key[0], episode.observation)
            self._calls[key] = runner.toolbox.start(self._actors[key], calls, images, pause.room)
        return True

    def replies(self, pauses: Sequence[Pause]) -> Prompts:
        """Waits for the paused answers' results, and returns them in packs."""
        keys = [(pause.answer.index, pause.answer.copy) for pause in pauses]
        results = self._runner.on_first_rank(lambda _: [self._calls.pop(k).result() for k in keys])
        samples = {}
        for key, pause, of_turn in zip(keys, pauses, results, strict=True):
            turn = self._episodes[key].turns[-1]
            turn.results, turn.reply = of_turn, self._encode(of_turn, pause.room)
            if not turn.reply:
                self._runner.warn_of_length()
                turn.results = [ToolResult.error(result.name, TOO_LONG) for result in of_turn]
                turn.reply = self._encode(turn.results, pause.room)
            if turn.reply:
                sample = extended(text_sample(turn.tokens[-1:]), turn.reply)
                samples[key] = replace(
                    sample,
                    positions=sample.positions + pause.position,
                    label_rows=np.array([len(sample) - 1]),
                    targets=np.zeros(1, dtype=np.int64),
                )
        return self._packs(samples, share=False)

    def _add_turn(self, answer: Continuation) -> Episode:
        """Parses an answer's newest turn, and appends it to its episode, which it returns."""
        episode = self._episodes.setdefault((answer.index, answer.copy), Episode())
        tokens = [*answer.tokens, *([] if answer.stop is None else [answer.stop])]
        preceding = self._tokenizer.template.generation_prompt
        if episode.turns and (reply := episode.turns[-1].reply):
            preceding = self._tokenizer.decode(reply.tokens[-_OPENING_TOKENS:], control_tokens=True)
        parsed = self._runner.parser.parse(tokens, preceding)
        text = self._tokenizer.decode(answer.tokens, control_tokens=True)
        message = parsed or {"role": "assistant", "content": self._tokenizer.decode(tokens)}
        is_malformed = parsed is None and answer.stop is not None
        episode.turns.append(SampledTurn(np.array(tokens), text, message, is_malformed))
        return episode

    def _encode(self, results: list[ToolResult], room: int) -> Sample | None:
        """Encodes a turn's results, or returns None unless they leave room for another token."""
        try:
            reply = self._encoder.tool_results([(each.name, each.parts) for each in results])
        except SampleError:
            return None
        return reply if len(reply) < room else None

    def _images(self, index: int, observation: Parts) -> list[Image]:
        """Returns the images of a prompt, or none if its record can no longer be read."""
        try:
            media = self._read(index).question.media
        except SampleError:
            media = []
        return [part for part in (*media, *observation) if isinstance(part, Image)]

    def _start(self, packs: Sequence[Pack], options: SamplingOptions) -> Prompts:
        """Resets an environment for each answer, and returns the prompts with the observations."""
        indexes = sorted(sample.index for each in packs for sample in each.samples)
        reset = partial(self._reset, options=options)
        outcomes = self._runner.on_first_rank(lambda tools: [reset(tools, i) for i in indexes])
        samples = {}
        for index, observations in zip(indexes, outcomes, strict=True):
            try:
                if isinstance(observations, SampleError):
                    raise observations
                prompts = list(map(cache(partial(self._prompt, index)), observations))
            except SampleError as cause:
                self.failures[index] = str(cause)
                continue
            for copy, (observation, prompt) in enumerate(zip(observations, prompts, strict=True)):
                episode = self._episodes[index, copy] = Episode([], observation, prompt)
                samples[index, copy] = prompt
                if (toolbox := self._runner.toolbox) and self._keeps_environments:
                    actor = self._actors[index, copy]
                    episode.environment = actor.environment
                    episode.start_reward = partial(toolbox.start_reward, actor)
        model = self._runner.model
        share = shares_prefixes(model.run, training=False) and model.capabilities.shared_prefixes
        return self._packs(samples, share)

    def _reset(
        self, toolbox: Toolbox, index: int, options: SamplingOptions
    ) -> list[Parts] | SampleError:
        """Resets a record's environments in order, with random numbers that no layout changes."""
        seed = derived_seed(self._runner.model.run.seed, "reset", options.step or 0, index) % 2**32
        try:
            conversation = self._read(index)
            record = RecordColumns(conversation, self._encoder.prompt(conversation).ground_truth)
            actors = {(index, copy): toolbox.acquire() for copy in range(options.copies)}
            for actor in actors.values():  # first, as only a new actor would draw numbers for this
                toolbox.build_environment(actor)
            with seeded_globals((seed,)):
                observations = [toolbox.reset(actor, record) for actor in actors.values()]
        except SampleError as error:
            return error
        self._actors |= actors
        return observations

    def _prompt(self, index: int, observation: Parts) -> Sample:
        """Encodes a record's prompt, with an observation appended to its last message."""
        return self._encoder.prompt(with_observation(self._read(index), observation))

    def _packs(self, samples: dict[Key, Sample], share: bool) -> Prompts:
        """Packs samples that each belong to one answer, and decodes their media in this process."""
        config, shard = self._runner.model.run, self._runner.model.groups.pixel_shard
        keys, listed = list(samples), list(samples.values())
        hashes = config.feature_cache.enabled and "vision" not in config.trained_parts

        def with_keys(packed: Pack) -> Pack:
            members = ((each, *keys[each.index]) for each in packed.samples)
            return replace(
                packed, samples=tuple(replace(m, index=i, copy=c) for m, i, c in members)
            )

        def load(packed: Pack) -> Pack:
            if shard is None:
                return with_keys(packed)
            sources, rows = list_media(packed, listed), shard_rows(packed.patches, *shard)
            decoded = self._encoder.decode_media(sources, rows, lambda _: (), hashes)
            for number, cause in decoded.causes.items():
                self.failures[keys[packed.samples[number].index][0]] = cause
            return decoded.attach(with_keys(packed))

        packs = pack(listed, with_pack_length(config).data, share)
        return list(map(with_keys, packs)), map(load, packs)
