"""Answers a dataset's questions on all ranks."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from nemo_vlm.config.progress import Advance, progress, unseen
from nemo_vlm.config.run import GenerationConfig
from nemo_vlm.data.conversation import Problem
from nemo_vlm.data.loader import Step, StepLoader
from nemo_vlm.data.tokenizer import Tokenizer
from nemo_vlm.inference.answers import Answer
from nemo_vlm.inference.generation import Prompts, generate_all
from nemo_vlm.models.loss import all_problems
from nemo_vlm.models.model import Model
from nemo_vlm.parallel import collectives

WITHOUT_REFERENCE = 256  # new tokens
_SLACK = 8  # tokens for the template around an answer, and for a slightly longer wording


def answer_all(
    model: Model, prompts: StepLoader, tokenizer: Tokenizer, settings: GenerationConfig
) -> tuple[list[Answer], list[Problem]]:
    """Returns every answer, in the dataset's order, and the bad samples, on every rank."""
    if settings.max_new_tokens is None:
        settings = replace(settings, max_new_tokens=_enough_tokens(prompts, tokenizer))
    with progress("Answering", prompts.samples, "answers") as advance:
        steps = prompts.steps(0, prompts.per_epoch)
        return answer_steps(model, steps, tokenizer, settings, advance)


def answer_steps(
    model: Model,
    steps: Iterable[Step],
    tokenizer: Tokenizer,
    settings: GenerationConfig,
    advance: Advance = unseen,
) -> tuple[list[Answer], list[Problem]]:
    """Returns the answers and the bad samples of some of a loader's steps, on every rank."""
    answers: list[Answer] = []
    problems: list[Problem] = []
    references: dict[int, str | None] = {}

    def batches() -> Iterator[Prompts]:
        for step in steps:
            references.update(step.references)
            yield step.packs, step.decoded()
            problems.extend(step.problems)  # decoding the media may have added some

    replicas = model.groups.data.size()
    batch_size = -(-model.run.data.global_batch_size // replicas)
    for made in generate_all(model, batches(), tokenizer.stop_ids, settings, batch_size):
        prediction = tokenizer.decode_answer(made.tokens)
        answers.append(Answer(made.index, prediction, references[made.index], not made.ended))
        advance(replicas)  # the other replicas keep about the same pace
    by_index = {a.index: a for own in collectives.gather(answers, patient=True) for a in own}
    return [by_index[index] for index in sorted(by_index)], all_problems(problems)


def _enough_tokens(prompts: StepLoader, tokenizer: Tokenizer) -> int:
    def needed(reference: str | None) -> int:
        if reference is None:
            return WITHOUT_REFERENCE
        return len(tokenizer.encode(tokenizer.escape(reference))[0]) + _SLACK

    longest = max(map(needed, prompts.references()), default=1)
    return max(collectives.gather(longest, patient=True))
