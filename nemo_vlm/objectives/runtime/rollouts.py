"""Samples completions for a step's prompts from the model that is being trained."""

from collections import defaultdict

import numpy as np

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.objective import RolloutSettings
from nemo_vlm.config.run import GenerationConfig
from nemo_vlm.data.batching.loader import StepBatch
from nemo_vlm.data.batching.pack import Ints
from nemo_vlm.data.conversation import SampleError
from nemo_vlm.data.dataset import Dataset
from nemo_vlm.data.encoding.branches import Branch, as_branches, with_branches
from nemo_vlm.data.encoding.encoder import SampleEncoder
from nemo_vlm.data.encoding.sample import Sample
from nemo_vlm.generation.loop import generate_all
from nemo_vlm.generation.sampling import SamplingOptions
from nemo_vlm.generation.slots import Continuation
from nemo_vlm.generation.tool_use import ToolRunner
from nemo_vlm.models.interface import VisionLanguageModel
from nemo_vlm.objectives.base import Batch, Record
from nemo_vlm.objectives.rollout import Rollout
from nemo_vlm.parallel import collectives
from nemo_vlm.tools.episode import Episode


class RolloutSampler:
    """Samples completions, and decodes them for the objective.

    Args:
        model: The model that is being trained.
        encoder: The run's sample encoder.
        teacher: The teacher, if any. Tokens outside its vocabulary are never sampled.
        tools: The tools that rollouts may call, if any.
    """

    def __init__(
        self,
        model: VisionLanguageModel,
        encoder: SampleEncoder,
        teacher: VisionLanguageModel | None = None,
        tools: ToolRunner | None = None,
    ) -> None:
        self.model, self.encoder, self.tokenizer = model, encoder, encoder.tokenizer
        self.banned = tuple(id_ for id_ in encoder.placeholder_ids if id_ < model.vocab_size)
        if teacher:
            self.banned += tuple(range(teacher.vocab_size, model.vocab_size))
        self.tools = tools
        self._episodes: dict[int, list[Episode]] = {}  # of the present step, by the prompt's index

    def start_step(self) -> None:
        """Forgets the previous step's episodes, so that their environments can be reset."""
        self._episodes = {}
        if self.tools:
            self.tools.release_environments()

    def sample(
        self,
        step: StepBatch,
        dataset: Dataset,
        settings: RolloutSettings,
        training: bool,
        greedy: bool,
    ) -> dict[int, list[Continuation]]:
        """Returns each prompt's completions by its index, except for bad samples.

        Args:
            step: This replica's prompts.
            dataset: The dataset that they index.
            settings: How to sample.
            training: If False, every validation draws the same random numbers.
            greedy: Whether to decode one greedy completion instead.
        """
        generation = GenerationConfig(
            max_new_tokens=settings.max_completion_length,
            temperature=0 if greedy else settings.temperature,
            top_p=1 if greedy else settings.top_p,
            top_k=0 if greedy else settings.top_k,
        )
        copies = 1 if greedy else settings.num_generations
        options = SamplingOptions(copies, step.number if training else -1, self.banned)
        batch_size, batches = max(copies * len(step.samples), 1), [(step.packs, step.decoded())]
        stop_ids = self.tokenizer.stop_ids
        tools = self.tools and self.tools.on(dataset, keeps_environments=True)
        generate = tools.generate_all if tools else generate_all
        completions = generate(self.model, batches, stop_ids, generation, batch_size, options)
        groups: dict[int, list[Continuation]] = defaultdict(list)
        for completion in sorted(completions, key=lambda each: (each.index, each.copy)):
            groups[completion.index].append(completion)
        if tools:
            step.bad_samples += tools.bad_samples()
            groups = {index: group for index, group in groups.items() if len(group) == copies}
            for index, group in groups.items():
                self._episodes[index] = [each.episode for each in group if each.episode]
        return groups

    def with_completions(self, prompt: Sample, record: Record) -> Sample:
        """Returns the sample to train on: a record's completions after one copy of its prompt."""
        if episodes := self._episodes.get(record.index):
            return as_branches([episode.as_sample(prompt) for episode in episodes])
        return with_branches(prompt, [Branch(each, len(each)) for each in record.answers])

    def log_tool_use(self, batch: Batch) -> None:
        """Logs how often the step's episodes called tools. Every rank must call this."""
        if not self.tools:
            return
        episodes = [each for group in self._episodes.values() for each in group]
        results = [result for episode in episodes for result in episode.results]
        failed = sum(result.failed for result in results)
        malformed = sum(episode.turns[-1].is_malformed for episode in episodes)
        counts = [len(episodes), len(results), failed, malformed]
        rollouts, calls, failures, malformed_calls = (
            total / self.model.run.strategy.ranks_per_replica
            for total in collectives.all_reduce_sum(counts)
        )
        batch.log("tools/call_frequency", calls, rollouts)
        batch.log("tools/failure_frequency", failures, calls)
        batch.log("tools/malformed_frequency", malformed_calls, rollouts)

    def decode(
        self,
        dataset: Dataset,
        index: int,
        ground_truth: str | None,
        completions: list[Continuation],
    ) -> Rollout:
        """Reads the prompt at `index` again, and returns it with its completions as text."""
        location = "{0.file}:{0.line}".format(dataset.bad_sample(index, ""))
        try:
            conversation = dataset[index]
        except SampleError as cause:
            raise UserError(
                f"{location} cannot be scored: {cause}. Run the command again."
            ) from None
        return Rollout(
            conversation,
            ground_truth,
            location,
            answers=[self.tokenizer.decode_answer(each.tokens) for each in completions],
            completions=[self.tokenizer.decode_completion(each.tokens) for each in completions],
            token_ids=[
                each.episode.token_ids if each.episode else sampled_tokens(each).tolist()
                for each in completions
            ],
            truncated=[not each.ended for each in completions],
            plain_text=self.encoder.plain_text,
            episodes=[each.episode for each in completions if each.episode],
        )


def sampled_tokens(completion: Continuation) -> Ints:
    """Returns the tokens to train on: exactly those sampled, including the stop token."""
    if completion.episode:
        return completion.episode.sampled_tokens
    stop = [] if completion.stop is None else [completion.stop]
    return np.array([*completion.tokens, *stop])
