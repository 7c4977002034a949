"""Implements the model interface with transformers' own model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from megatron.core.enums import ModelType
from megatron.core.transformer import MegatronModule
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import GenerationConfig

from nemo_vlm.checkpoint.pretrained.new_tokens import needed_rows
from nemo_vlm.checkpoint.pretrained.sources import locate_model_files, read_json
from nemo_vlm.config.errors import UserError, first_line
from nemo_vlm.config.parts import PARTS
from nemo_vlm.config.run import RunConfig
from nemo_vlm.data.batching.pack import DUMMY_PACK, Ints, Pack
from nemo_vlm.data.conversation import Conversation
from nemo_vlm.data.encoding.encoder import SampleEncoder
from nemo_vlm.models.feature_store import Store
from nemo_vlm.models.interface import (
    Capabilities,
    ModelOutput,
    PackLoss,
    VisionLanguageModel,
    cross_entropy,
)
from nemo_vlm.models.transformers.decoding import Answers, State
from nemo_vlm.models.transformers.encoder import ProcessorEncoder
from nemo_vlm.models.transformers.features import Features, is_frozen
from nemo_vlm.models.transformers.forward import Forward
from nemo_vlm.models.transformers.head import FinishedLogits, FusedTable, Head
from nemo_vlm.models.transformers.layers import Adapter, WithGradients, recompute
from nemo_vlm.models.transformers.self_check import SelfCheck
from nemo_vlm.models.transformers.spec import part_of_module
from nemo_vlm.models.transformers.structure import build_empty, find_decoder, layer_stacks
from nemo_vlm.models.transformers.weights import Weights
from nemo_vlm.nn.attention.backends import choose_backend
from nemo_vlm.nn.kv_cache import KVCache, Prefill
from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.parallel import collectives
from nemo_vlm.parallel.device.backend import current_device, weights_dtype
from nemo_vlm.parallel.groups import ProcessGroups
from nemo_vlm.parallel.mappings import to_device
from nemo_vlm.parallel.schedule import run_schedule
from nemo_vlm.parallel.sharding import ShardedParameter

_SHORTCUT_NAMES = {
    "packing": "sequence packing",
    "shared_prefixes": "shared prefixes",
    "reused_features": "reused image features",
    "fused_loss": "the fused loss",
}


class _Chunk(MegatronModule):
    """Holds the parameters that DDP and the optimizer see, and runs a function on the model."""

    model_type = ModelType.encoder_or_decoder

    def __init__(self, config: Any, held: nn.Module, run: Callable[[Callable], Any]) -> None:
        super().__init__(config)
        self.held, self._run = held, run

    def set_input_tensor(self, _: Any) -> None:
        """Does nothing, as there is no earlier pipeline stage."""

    def forward(self, function: Callable[[], Any]) -> Any:
        return self._run(function)


class TransformersModel(VisionLanguageModel):
    """Wraps an `AutoModelForImageTextToText`. Its weights must still be loaded.

    The model stays in evaluation mode, so it has no dropout of its own.

    Attributes:
        forward_pass: Holds transformers' model as `hf`, and the `shortcuts` that are in use.
    """

    embedding_stage = 0

    def __init__(self, config: RunConfig, groups: ProcessGroups) -> None:
        super().__init__(config, groups)
        model = config.model
        self.device, self.dtype = current_device(), weights_dtype(config.trainer.precision)
        self.attention_backend, self._attention_note = choose_backend(
            model.attention_backend, [model.decoder], self.dtype, self.device
        )
        setup = ModelSetup(
            groups, self.dtype, self.device, attention_backend=self.attention_backend
        )
        self.megatron_config = setup.megatron_config(calculate_per_token_loss=True)
        folder = locate_model_files(model)
        hf = build_empty(folder, model.trust_remote_code, self.dtype, needed_rows(model))
        hf.generation_config = _plain_generation(hf.generation_config, folder)
        self._weights = Weights(hf, config, setup)
        self._sharded, self._features = self._weights.sharded, Features(hf)
        self.forward_pass = Forward(hf, setup, self._features)
        self.sharded_parameters = [*self._weights.parameters, *self._weights.buffers()]
        if self._sharded:
            shards = nn.ParameterList(each.parameter for each in self._weights.parameters)
            chunk = _Chunk(self.megatron_config, shards, self._sharded.root.__call__)
        else:
            chunk = _Chunk(self.megatron_config, hf, lambda function: function())
        self.chunks, self._kv_cache = nn.ModuleList([chunk]), KVCache()
        self._recompute([part for part, s in model.stacks.items() if s.recompute_granularity])
        self._check_inputs: tuple[SampleEncoder | None, Sequence[Conversation]] = None, ()
        self._is_checked = False
        self._answers: Answers | None = None  # while it generates
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.forward_pass.hf.eval().modules():
            if isinstance(module, Adapter):
                module.drops_out = mode
        return self

    # The self-check

    def check_shortcuts(
        self, encoder: SampleEncoder | None, samples: Sequence[Conversation]
    ) -> None:
        """Runs the self-check. A frozen model puts that off, as generating needs no shortcut."""
        self._check_inputs = encoder, samples
        if self._sharded:
            with self.running(backward=False):
                try:
                    self.chunks[0](self._sharded.dummy_pass)
                except (TypeError, ValueError, AttributeError) as error:
                    raise UserError(
                        "strategy.fsdp needs a model that runs on text alone, and this one does "
                        f"not ({first_line(error)}). Turn it off."
                    ) from None
        if self.run.trained_parts or self._sharded:
            self._choose_shortcuts()

    @cached_property
    def _self_check(self) -> SelfCheck:
        encoder, samples = self._check_inputs
        return SelfCheck(
            self.forward_pass, self.run, encoder or ProcessorEncoder(self.run), samples
        )

    def _choose_shortcuts(self) -> None:
        if self._is_checked:
            return
        was_training = self.training
        with self.eval().running(backward=False):
            self.forward_pass.shortcuts = self.chunks[0](self._self_check.shortcuts)
        self._is_checked = True
        self.train(was_training)

    @cached_property
    def _joins_answers(self) -> bool:
        return self._self_check.joins_answers()

    @property
    def capabilities(self) -> Capabilities:
        shortcuts, encoders = self.forward_pass.shortcuts, self._features.encoders
        return Capabilities(
            generation=True,
            branches=True,  # without shared prefixes, each is computed as a sequence of its own
            shared_prefixes=shortcuts.packing and shortcuts.splitting,
            feature_cache=shortcuts.reused_features and any(map(is_frozen, encoders)),
            gradient_checkpointing=not all(
                getattr(layer, "is_recomputed", False) for layer in self._layers_of(["decoder"])
            ),
        )

    def notes(self) -> list[str]:
        passed = vars(self.forward_pass.shortcuts) | vars(self.capabilities)
        on = [name for key, name in _SHORTCUT_NAMES.items() if passed[key]]
        off = [name for key, name in _SHORTCUT_NAMES.items() if not passed[key]]
        note = f"transformers runs this {type(self.forward_pass.hf).__name__}."
        note += f" The self-check turned on {', '.join(on)}." if on else ""
        note += (
            f" Off, as they differ from its plain forward pass: {', '.join(off)}." if off else ""
        )
        return [note] + ([] if self.device.type == "cpu" else [self._attention_note])

    # Forward and backward passes

    def run_packs(
        self,
        packs: Sequence[Pack],
        loaded: Iterator[Pack],
        finish: Callable[[Pack, ModelOutput], Tensor],
        *,
        backward: bool = False,
        caches: Sequence[Prefill] | None = None,
        loss: PackLoss = cross_entropy,
        balance: Any = None,
    ) -> None:
        if caches is None or any(cache.past is not None for cache in caches):
            self._choose_shortcuts()
        if caches is not None:
            for pack, cache in zip(loaded, caches, strict=False):
                self.in_flight = pack
                finish(pack, self._while_generating(partial(self._prefill, pack, cache)))
        else:
            count = max(len(packs), 1)
            count = max(collectives.all_gather_object(count)) if self._sharded else count

            def forward(chunk: nn.Module, pack: Pack) -> Tensor:
                self.in_flight = pack
                return finish(pack, chunk(partial(self._pack_output, pack, loss)))

            padded = islice(chain(islice(loaded, len(packs)), repeat(DUMMY_PACK)), count)
            with self.running(backward):
                run_schedule(
                    list(self.chunks), [padded], count, [], forward, self.groups, not backward
                )
        self.in_flight = None
        if not backward or self.device.type == "cpu":
            self.flush_features()

    def _pack_output(self, pack: Pack, loss: PackLoss) -> ModelOutput:
        forward, is_sharded = self.forward_pass, self._sharded is not None
        outputs = forward(pack) if pack.samples else torch.zeros(0, 1, device=self.device)
        self._features.forget()
        reached = self._sharded.catch_up() if self._sharded else []
        if torch.is_grad_enabled():
            # A sharded layer looks after its own weights, which are not gathered now.
            weights = (w for w in forward.hf.parameters() if type(w) is nn.Parameter)
            reached += [weight for weight in weights if weight.requires_grad]
            outputs = WithGradients.apply(outputs, is_sharded, *reached)
        is_fused = forward.shortcuts.fused_loss and pack.samples
        head = Head(FusedTable.of(forward.hf) if is_fused else FinishedLogits(outputs), is_sharded)
        mask = self._sample_mask(pack)
        return ModelOutput(loss(head, outputs, pack, mask), mask)

    def _sample_mask(self, pack: Pack) -> Tensor:
        decoded = np.ones(len(pack.samples)) if pack.decoded is None else pack.decoded
        return to_device(decoded.astype(np.float32), self.device)

    @contextmanager
    def running(self, backward: bool) -> Iterator[None]:
        with super().running(backward), self._sharded.running() if self._sharded else nullcontext():
            try:
                yield
            finally:
                self._features.forget()

    def recompute_fully(self) -> None:
        self._recompute(["vision", "decoder"])

    def _recompute(self, parts: Sequence[str]) -> None:
        config = getattr(self.forward_pass.decoder, "config", self.forward_pass.hf.config)
        for layer in self._layers_of(parts):
            recompute(layer, config)

    def _layers_of(self, parts: Sequence[str]) -> list[nn.Module]:
        stacks = layer_stacks(self.forward_pass.hf)
        return [layer for path, stack in stacks if part_of_module(path) in parts for layer in stack]

    # Generation

    @property
    def kv_cache(self) -> KVCache:
        return self._kv_cache  # stays empty, as transformers' caches hold the keys

    def start_generation(self) -> None:
        self.await_weights()
        self._answers = Answers(lambda: self._joins_answers, self.forward_pass.length_limit)
        if self._sharded:
            self._sharded.root.unshard()  # type: ignore[operator]

    def _while_generating(self, function: Callable[[], Any]) -> Any:
        """Calls `function` without gradients. FSDP keeps its root gathered until the end."""
        with VisionLanguageModel.running(self, backward=False):
            return self.chunks[0](function)

    def _prefill(self, pack: Pack, cache: Prefill) -> ModelOutput:
        """Runs each prompt, or each reply to a paused answer, and returns the logits after it."""
        assert self._answers
        logits, forward = [], self.forward_pass
        for sample, slots in zip(
            pack.samples, cache.slots.view(len(pack.samples), -1).tolist(), strict=True
        ):
            if cache.past is None:
                state, last = State.prefill(forward, pack, sample.rows)
            else:
                state = self._answers.take(slots[0])
                last = state.extend(forward, pack, sample.rows)
            self._answers.put(slots, state)
            logits.append(last)
        self._features.forget()
        return ModelOutput(torch.cat(logits), self._sample_mask(pack))

    def decode_step(self, inputs: Ints, choose: Callable[[Tensor], Tensor]) -> Tensor:
        assert self._answers
        step = partial(self._answers.step, inputs[2].tolist(), to_device(inputs[0], self.device))
        return choose(self._while_generating(step))

    def finish_generation(self) -> None:
        self._answers = None
        if self._sharded:
            with self.running(backward=False):
                self.chunks[0](self._sharded.catch_up)

    # The cache of vision features

    def use_feature_cache(self, recurring: NDArray[np.bool_] | None = None) -> None:
        settings, features = self.run.feature_cache, self._features
        if settings.enabled and self.capabilities.feature_cache:
            folder = Path(self.run.cache_dir, "features")
            features.store = features.store or Store(folder, settings.max_gb * 1e9)
            features.recurring = recurring

    @property
    def feature_cache(self) -> Features | None:
        return self._features if self._features.store else None

    def drop_feature_cache(self) -> None:
        self._features.close_store()

    # Weights

    @property
    def layers(self) -> list[nn.Module]:
        return list(find_decoder(self.forward_pass.hf)[1])

    @property
    def vocab_size(self) -> int:
        return self.forward_pass.hf.config.get_text_config().vocab_size

    def current_buffers(self) -> Iterator[ShardedParameter]:
        # They never change in evaluation mode, so those of a frozen part stay in a base model.
        parts = self.run.trained_in_full if self.run.saves_only_trained else PARTS
        return (each for each in self._weights.buffers() if vars(each.parameter)["part"] in parts)

    def set_frozen_adapters(self, rank: Callable[[str], int | None]) -> set[str]:
        ranks = {layer: rank(layer) for layer in self._weights.adaptable_layers}
        for layer, layer_rank in ranks.items():
            if layer_rank is not None:
                self._weights.set_frozen_adapter(layer, layer_rank)
        self.sharded_parameters = [*self._weights.parameters, *self._weights.buffers()]
        return {layer for layer, layer_rank in ranks.items() if layer_rank}

    def replica(self, sharded: ShardedParameter, sharded_by_data: bool = False) -> int:
        return 0 if sharded.tensor_parallel else super().replica(sharded, sharded_by_data)


def _plain_generation(implied: GenerationConfig, folder: Path) -> GenerationConfig:
    """Returns generation settings with only the model's special tokens. Our loop does the rest."""
    stored = implied.to_dict() | read_json(folder / "generation_config.json")
    kinds = ("bos", "eos", "pad", "decoder_start")
    return GenerationConfig(
        **{f"{kind}_token_id": stored.get(f"{kind}_token_id") for kind in kinds}
    )
