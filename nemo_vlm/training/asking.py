"""Implements `VLMModule.ask`, which answers questions with the weights that are being trained."""

from dataclasses import asdict, replace
from typing import Any

import torch.distributed as dist

from nemo_vlm.config.errors import require
from nemo_vlm.config.objective import ObjectiveConfig
from nemo_vlm.config.run import AnsweringConfig
from nemo_vlm.generation.api import LoadedModel
from nemo_vlm.models.interface import VisionLanguageModel


class Asker:
    """Asks a model that belongs to a training run, and leaves it ready to go on training."""

    def __init__(self, model: VisionLanguageModel) -> None:
        # A question has none of the fields that the run's objective may require of a record. It
        # does get the objective's tools.
        config = replace(AnsweringConfig(**vars(model.run)), objective=ObjectiveConfig())
        if (rollouts := model.run.objective.requirements.rollouts) and rollouts.tools:
            limit = config.generation.max_new_tokens or rollouts.max_completion_length
            generation = replace(config.generation, **asdict(rollouts.tools), max_new_tokens=limit)
            config = replace(config, generation=generation)
        self._model, self._loaded = model, LoadedModel(config, model)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Takes the arguments of `LoadedModel.ask`, and returns its result."""
        model, ranks = self._model, self._model.run.trainer.world_size
        require(
            ranks == 1 or (dist.is_initialized() and dist.get_world_size() == ranks),
            "The other ranks have ended, and their weights with them. Outside a script, save with "
            "a ModelCheckpoint callback, and ask that checkpoint with nemo_vlm.load.",
        )
        model.await_weights()
        model.flush_features()
        model.drop_feature_cache()  # it is for the dataset's samples, and the next step reopens it
        was_training = model.training
        model.eval()
        try:
            return self._loaded.ask(*arguments, **keywords)
        finally:
            model.train(was_training)
