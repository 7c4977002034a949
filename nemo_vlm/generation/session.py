"""Holds a model that is loaded for inference."""

import logging
import shlex
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from nemo_vlm.building import load_model, make_loader
from nemo_vlm.checkpoint.hf.load import check_weights
from nemo_vlm.checkpoint.pretrained.sources import locate
from nemo_vlm.config.files import read_config
from nemo_vlm.config.run import GenerationConfig, RunConfig
from nemo_vlm.data.batching.packing import pack, shares_prefixes
from nemo_vlm.data.conversation import BadSample, Conversation, SampleError
from nemo_vlm.data.dataset import Dataset
from nemo_vlm.data.encoding.encoder import SampleEncoder, open_encoder
from nemo_vlm.evaluation.answers import Answer
from nemo_vlm.generation.answering import answer_all, default_max_new_tokens
from nemo_vlm.generation.loop import generate
from nemo_vlm.generation.reading import answer_options, read_answer
from nemo_vlm.generation.tool_use import ToolRunner
from nemo_vlm.models.interface import VisionLanguageModel
from nemo_vlm.parallel.groups import initialize_model_parallel


class Session:
    """A frozen model and its encoder, for generating answers.

    In a parallel layout, every rank must build one and call the same methods.

    Args:
        config: The settings.
        model: A model that is already built, to use in place of loading one.
        encoder: The config's encoder, if one is open already.
    """

    def __init__(
        self,
        config: RunConfig,
        model: VisionLanguageModel | None = None,
        encoder: SampleEncoder | None = None,
    ) -> None:
        if model is None:
            check_weights(config.model)
        frozen = replace(config.model, freeze=("vision", "connector", "decoder"))
        self.config = replace(config, model=frozen, peft=None)
        self.encoder = encoder or open_encoder(config)
        self.model = (
            load_model(self.config, encoder=self.encoder).eval() if model is None else model
        )
        self.tools = ToolRunner.for_run(self.model, self.encoder)
        if not self.tools and model is None:
            _warn_of_missing_tools(config.model.pretrained)

    def answer(
        self, dataset: Dataset, generation: GenerationConfig, limit: int | None = None
    ) -> tuple[list[Answer], list[BadSample]]:
        """Returns the answers to the dataset's prompts, at most `limit`, and the bad samples."""
        prompts = make_loader(dataset, self.encoder, self.config, prompts=True, limit=limit)
        prompts.share_prefixes &= self.model.capabilities.shared_prefixes
        with closing(prompts):
            tools = self.tools.on(dataset) if self.tools else None
            return answer_all(self.model, prompts, self.encoder.tokenizer, generation, tools)

    def ask(
        self, conversations: Sequence[Conversation], generation: GenerationConfig, start: int = 0
    ) -> list[Answer]:
        """Answers the conversations, in order. Raises `SampleError` if one cannot be read.

        They are numbered from `start`. With the seed, its number determines a sampled answer.
        """
        config, tokenizer = self.config, self.encoder.tokenizer
        initialize_model_parallel(
            config.strategy
        )  # a Trainer in this process may have used other groups
        shard = self.model.groups.pixel_shard
        numbered = dict(enumerate(conversations, start))
        samples = {number: self.encoder.prompt(each) for number, each in numbered.items()}
        packs = pack(
            samples,
            config.data,
            shares_prefixes(config, training=False) and self.model.capabilities.shared_prefixes,
        )
        loaded = (self.encoder.with_media(p, samples, shard) if shard else p for p in packs)
        settings = replace(
            generation,
            max_new_tokens=generation.max_new_tokens or default_max_new_tokens(tokenizer),
        )
        options = answer_options(settings, tokenizer)
        stop_ids = tokenizer.stop_ids
        if self.tools:
            tools, batches = self.tools.on(numbered), [(packs, loaded)]
            continuations = list(
                tools.generate_all(self.model, batches, stop_ids, settings, len(samples), options)
            )
            for cause in tools.failures.values():
                raise SampleError(cause)
        else:
            continuations = generate(self.model, packs, loaded, stop_ids, settings, options)
        answers = (read_answer(each, tokenizer, settings) for each in continuations)
        return sorted(answers, key=lambda answer: answer.index)


def _warn_of_missing_tools(pretrained: str | None) -> None:
    """Warns if the model's run had tools. They are code, so they are never imported unasked."""
    source = locate(pretrained, weights=False) if pretrained else None
    if (
        source
        and source.is_checkpoint
        and (had := read_config(source.folder / "config.yaml").tools)
    ):
        settings = [f"generation.tools=[{','.join(had.tools)}]"] * bool(had.tools)
        settings += [f"generation.environment={had.environment}"] * bool(had.environment)
        logging.getLogger(__name__).warning(
            "This model was trained with tools, and now has none. To use them, add %s",
            shlex.join(settings),
        )
