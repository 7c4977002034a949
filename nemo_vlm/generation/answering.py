"""Generates answers to a dataset's prompts, and gathers them from all ranks."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from nemo_vlm.config.progress import Advance, ignore_progress, progress
from nemo_vlm.config.run import GenerationConfig
from nemo_vlm.data.batching.loader import StepBatch, StepLoader
from nemo_vlm.data.conversation import BadSample
from nemo_vlm.data.encoding.tokenizer import Tokenizer
from nemo_vlm.evaluation.answers import Answer
from nemo_vlm.generation.loop import Prompts, generate_all
from nemo_vlm.generation.reading import answer_options, read_answer
from nemo_vlm.generation.sampling import SamplingOptions
from nemo_vlm.generation.tool_use import ToolUse
from nemo_vlm.models.interface import VisionLanguageModel
from nemo_vlm.parallel import collectives
from nemo_vlm.parallel.collectives import all_gather_unique

# The defaults for `generation.max_new_tokens`.
_DEFAULT_LIMIT = 256
_REASONING_LIMIT = 4096  # for a chat template that lets the model think first
_SCORED_MARGIN = 1024  # the least room for a scored answer beyond twice the ground truth


def default_max_new_tokens(tokenizer: Tokenizer) -> int:
    """Returns the default maximum number of new tokens for an answer that is not scored."""
    return _REASONING_LIMIT if tokenizer.template.may_reason else _DEFAULT_LIMIT


def scored_max_new_tokens(longest: int, tokenizer: Tokenizer) -> int:
    """Returns the default limit for a scored answer, given the `longest` ground truth in tokens."""
    return 2 * longest + max(default_max_new_tokens(tokenizer), _SCORED_MARGIN)


def answer_all(
    model: VisionLanguageModel,
    prompts: StepLoader,
    tokenizer: Tokenizer,
    settings: GenerationConfig,
    tools: ToolUse | None = None,
) -> tuple[list[Answer], list[BadSample]]:
    """Answers every prompt of a loader. Every rank must call this.

    If `settings.max_new_tokens` is unset, the limit is well above the longest ground truth, and an
    answer that is stuck repeating itself is cut off earlier.

    Returns:
        All the answers in the dataset's order, and the bad samples, on every rank.
    """
    options = SamplingOptions()
    if settings.max_new_tokens is None:
        longest = _longest_ground_truth(prompts, tokenizer)
        limit = scored_max_new_tokens(longest, tokenizer)
        settings = replace(settings, max_new_tokens=min(limit, model.run.data.seq_length))
        options = SamplingOptions(cut_repetition_after=2 * longest)
    with progress("Answering", prompts.samples, "answers") as advance:
        steps = prompts.steps(0, prompts.per_epoch)
        return answer_steps(model, steps, tokenizer, settings, advance, options, tools)


def answer_steps(
    model: VisionLanguageModel,
    steps: Iterable[StepBatch],
    tokenizer: Tokenizer,
    settings: GenerationConfig,
    advance: Advance = ignore_progress,
    options: SamplingOptions = SamplingOptions(),  # noqa: B008
    tools: ToolUse | None = None,
) -> tuple[list[Answer], list[BadSample]]:
    """Answers the prompts of some batches. Every rank must call this.

    Args:
        model: The model.
        steps: This rank's share of each batch of prompts.
        tokenizer: Supplies the stop tokens, and decodes the answers.
        settings: The sampling settings. `max_new_tokens` must be set.
        advance: Advances a progress bar by a number of answers.
        options: Further sampling options.
        tools: Runs the answers' tool calls, if the run has tools.

    Returns:
        All the answers in the dataset's order, and the bad samples, on every rank.
    """
    answers: list[Answer] = []
    bad_samples: list[BadSample] = []
    references: dict[int, str | None] = {}

    def prompt_batches() -> Iterator[Prompts]:
        """Yields each step's prompts, and collects its ground truths and bad samples."""
        for step in steps:
            references.update(step.ground_truths)
            yield step.packs, step.decoded()
            bad_samples.extend(step.bad_samples)  # decoding the media may have added some

    replicas = model.groups.data.size()
    batch_size = -(-model.run.data.global_batch_size // replicas)
    options = answer_options(settings, tokenizer, options)
    generate = tools.generate_all if tools else generate_all
    for completion in generate(
        model, prompt_batches(), tokenizer.stop_ids, settings, batch_size, options
    ):
        answers.append(read_answer(completion, tokenizer, settings, references[completion.index]))
        advance(replicas)  # the other replicas keep about the same pace
    bad_samples += tools.bad_samples() if tools else []
    by_index = {
        answer.index: answer
        for from_rank in collectives.all_gather_object(answers, timeout=False)
        for answer in from_rank
    }
    return [by_index[index] for index in sorted(by_index)], all_gather_unique(bad_samples)


def _longest_ground_truth(prompts: StepLoader, tokenizer: Tokenizer) -> int:
    """Returns the length in tokens of the longest ground-truth answer on any rank."""
    texts = filter(None, prompts.ground_truths())
    longest = max((len(tokenizer.encode(tokenizer.escape(text))[0]) for text in texts), default=0)
    return max(collectives.all_gather_object(longest, timeout=False))
