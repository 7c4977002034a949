"""Defines the dataclasses for every setting of a run, except the model's and the objective's.

conf/config.yaml has the defaults, and describes each key.
"""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

from nemo_vlm.config.model import ModelConfig, Quantization
from nemo_vlm.config.objective import ObjectiveConfig, RecordKind
from nemo_vlm.config.parts import PARTS, Part
from nemo_vlm.config.tools import ToolSettings

Precision = Literal["32", "bf16-mixed", "16-mixed"]


@dataclass(frozen=True, kw_only=True)
class DataSource:
    """One entry of `data.train` or `data.val`."""

    path: str  # a file, a folder, a glob, or a data set on the Hub
    weight: float = 1.0  # how many times an epoch holds each of its samples
    commit: str | None = None  # of a Hub dataset; filled in, so that the run records it


@dataclass(frozen=True, kw_only=True)
class Columns:
    """A table's column names, or dotted paths into its records. None tries the common names."""

    image: tuple[str, ...] | None
    video: tuple[str, ...] | None
    question: str | None
    answer: tuple[str, ...] | None  # several columns make a JSON answer
    answers: str | None = None  # a column with a list of acceptable answers
    inherited: tuple[str, ...] = ()  # the keys above that came from an earlier run


@dataclass(frozen=True, kw_only=True)
class DataLimits:
    """Upper limits that keep one huge image or record from exhausting memory."""

    image_megapixels: float
    record_mb: float
    nesting: int
    pages: int = 100  # that a record reads of one PDF or TIFF


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """The `data` section: what to read, how to encode it, and how to batch it."""

    train: tuple[DataSource, ...]  # empty: the digits example
    val: tuple[DataSource, ...]
    val_fraction: float
    media_root: str | None
    prompt: str | None
    system: str | None
    chat_template: str | None  # a template's text, or a file that holds it
    columns: Columns
    encoding: str | None  # of text files whose encoding cannot be told from their bytes
    limits: DataLimits
    max_bad_fraction: float
    global_batch_size: int
    seq_length: int
    pack_length: int | None  # a pack stops growing here; None is seq_length, or on a CPU less
    min_pixels: int | None
    max_pixels: int | None
    fps: float
    max_frames: int
    video_max_pixels: int | None
    video_max_tokens: int | None  # None follows from seq_length
    video_sampling: Literal["processor", "fill"] | None = None  # None behaves as fill
    shuffle: bool
    packing: bool
    group_by_media: bool
    share_prefixes: bool
    truncate: bool
    num_workers: int | None  # 0 decodes in the training process; None follows the cores
    prefetch_mb: float  # decoded pixels that wait for the model, over all ranks of a node
    max_samples: int | None = None  # use only the first N records
    ignore: tuple[str, ...] = ()  # record keys that may stay unread without an error
    box_format: Literal["json", "markup"] | None = None  # None is the family's format
    box_units: Literal["pixels", "norm1", "model"] | None = None  # of boxes typed into text
    rules_version: int | None = None  # 1 or None reads and splits data as release 0.1.0 did
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict, hash=False)
    split_turns: bool | Literal["auto"] = False  # each answer becomes a separate sample
    format: str | None = None  # a built-in record format or an import path; None detects it
    answer_index: Literal[0, 1, "text"] | None = None  # how a number names one of the options
    augment: str | None = None  # a preset or an import path; for training images only

    # The kind of record to read. It is not a setting: `RunConfig` takes it from the objective.
    holds: ClassVar[RecordKind] = "conversations"
    holds_preferences: ClassVar[bool] = False  # whether some answers are ones to avoid

    @property
    def has_first_rules(self) -> bool:
        """Whether data is read and split by `rules_version=1`, the rules of release 0.1.0."""
        return self.rules_version in (None, 1)

    @property
    def pack_limit(self) -> int:
        """The number of tokens at which a packed micro-batch stops growing."""
        return min(self.pack_length or self.seq_length, self.seq_length)

    def in_packs_of(self, tokens: int | None) -> Self:
        """Returns a copy, for use only in packing, that limits each pack to `tokens`.

        A longer sample gets a pack to itself.
        """
        return replace(self, seq_length=min(self.seq_length, tokens or self.seq_length))


class PairsConfig(DataConfig):
    """Data settings for records that are preference pairs."""

    holds, holds_preferences = "pairs", True


class FeedbackConfig(DataConfig):
    """Data settings for records whose last answer is labelled as desirable or not."""

    holds, holds_preferences = "feedback", True


class PromptsConfig(DataConfig):
    """Data settings for records that are prompts to sample completions for."""

    holds = "prompts"


class QuestionsConfig(PromptsConfig):
    """Data settings for records that nemo-vlm-generate answers, whatever the objective."""


@dataclass(frozen=True, kw_only=True)
class PipelineLayers:
    """Each stage's layer count, one row per virtual chunk. None balances the stages by cost."""

    vision: tuple[tuple[int, ...], ...] | None
    decoder: tuple[tuple[int, ...], ...] | None


@dataclass(frozen=True, kw_only=True)
class StrategyConfig:
    """The `strategy` section: the parallel layout. Data parallelism takes the remaining ranks."""

    tensor_model_parallel_size: int
    pipeline_model_parallel_size: int
    virtual_pipeline_model_parallel_size: int | None
    context_parallel_size: int
    sequence_parallel: bool
    use_distributed_optimizer: bool
    overlap_grad_reduce: bool
    pipeline_num_layers: PipelineLayers
    timeout_minutes: float
    expert_model_parallel_size: int = 1  # ranks of one pipeline stage that split the experts
    overlap_param_gather: bool = True  # overlaps the weights' all-gather with the forward pass
    tp_comm_overlap: bool = False  # overlaps tensor-parallel collectives with matmuls
    fsdp: bool = False  # shards the transformers backend's weights, gradients and optimizer state

    @property
    def distributes_optimizer(self) -> bool:
        """Whether megatron-core shards the optimizer's state. With FSDP it is sharded already."""
        return self.use_distributed_optimizer and not self.fsdp

    @property
    def ranks_per_replica(self) -> int:
        """How many ranks hold one copy of the model and work on the same samples."""
        return (
            self.tensor_model_parallel_size
            * self.pipeline_model_parallel_size
            * self.context_parallel_size
        )


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    """The `trainer` section: the devices, the run's length, validation and precision."""

    devices: int
    num_nodes: int
    max_steps: int | None  # wins over max_epochs
    max_epochs: int | None
    val_check_interval: int | float | None  # steps, or a share of an epoch; None is every epoch
    val_generate_samples: int  # how many validation samples get a generated answer
    deterministic: bool
    precision: Precision | None  # None is bf16 on a GPU and 32 on a CPU
    max_nonfinite_steps: int  # this many skipped updates in a row stop the run
    profile: bool  # write a torch profiler trace of a few steps
    callbacks: dict[str, dict[str, Any]]  # by name: a _target_ and its arguments
    early_stopping_patience: int | None = None  # validations without a new best before it stops
    max_steps_without_signal: int | None = None  # with rewards; None follows the batch size

    @property
    def world_size(self) -> int:
        """The total number of ranks."""
        return self.devices * self.num_nodes


@dataclass(frozen=True, kw_only=True)
class LrScale:
    """A factor on the learning rate for each part of the model."""

    vision: float
    connector: float
    decoder: float


@dataclass(frozen=True, kw_only=True)
class OptimConfig:
    """The `optim` section: AdamW and its learning-rate schedule."""

    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    clip_grad: float  # 0 does not clip
    warmup_steps: int | None  # None is 3% of the run
    schedule: Literal["cosine", "linear", "constant"]
    min_lr: float
    lr_scale: LrScale
    initial_loss_scale: float  # fp16
    min_loss_scale: float
    warmup_ratio: float | None = None  # the warm-up as a share of the run, in place of its steps
    offload: bool = False  # keeps fp32 master weights and Adam's moments in host memory
    moments: Literal["fp32", "bf16"] = "fp32"


@dataclass(frozen=True, kw_only=True)
class MemoryConfig:
    """The `memory` section: choosing a pack length and gradient checkpointing that fit."""

    fit: bool | Literal["auto"] = "auto"  # auto is on with a GPU, or with a limit
    limit_gb: float | None = None  # of each rank; None is what its device has free

    @property
    def is_asked(self) -> bool:
        """Whether the user asked for the run to be fitted to memory, even on a CPU."""
        return self.fit is True or self.limit_gb is not None


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    """The `peft` section: which layers get LoRA adapters, and their size."""

    rank: int
    alpha: float
    dropout: float
    parts: tuple[Part, ...]
    modules: tuple[str, ...] | None  # None is every linear layer of those parts' layers
    train_in_full: tuple[Part, ...]
    new_adapter: bool = True  # False keeps training the adapter of model.pretrained

    def targets(self, module: str) -> bool:
        """Returns whether `modules` selects a layer. `up` selects transformers' `gate_up_proj`."""
        short_names = module.split("_")[:-1] if module.endswith("_proj") else []
        return any(name in (module, *short_names) for name in self.modules or [module])


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    """The `checkpoint` section: when to save, what to keep, and whether to export."""

    every_n_steps: int | None
    every_minutes: float | None
    keep_last: int
    keep_best: str | None  # a validation metric
    background: bool
    export: bool
    keep_best_mode: Literal["auto", "min", "max"] = "auto"

    @property
    def lower_is_better(self) -> bool:
        """Whether the best checkpoint has the lowest `keep_best` metric, not the highest."""
        is_loss = (self.keep_best or "").endswith(("loss", "/cut_off", "/cut_off_share"))
        return is_loss if self.keep_best_mode == "auto" else self.keep_best_mode == "min"


@dataclass(frozen=True, kw_only=True)
class FeatureCacheConfig:
    """The `feature_cache` section: caching a frozen vision encoder's outputs on disk."""

    enabled: bool  # it is used only where it cannot change results
    max_gb: float


@dataclass(frozen=True, kw_only=True)
class GenerationConfig(ToolSettings):
    """The `generation` section: how answers are sampled in validation and inference."""

    max_new_tokens: int | None  # None follows the ground-truth answers and the chat template
    temperature: float
    top_p: float
    top_k: int  # 0 keeps every token
    json_schema: str | None = None  # as JSON text, so that a saved config needs no other file
    stop: tuple[str, ...] = ()  # strings that end an answer, and are left out of it


@dataclass(frozen=True, kw_only=True)
class LoggerConfig:
    """The `logger` section: where metrics go, besides the run's metrics.jsonl."""

    type: Literal["wandb", "tensorboard", "csv", "none"]
    also: tuple[Literal["tensorboard", "csv"], ...] = ()  # the other loggers in logger=[a,b]
    # Only for W&B:
    log_samples: bool = False
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    mode: Literal["online", "offline", "disabled"] | None = None


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """All settings of a run. `nemo_vlm.load_config` builds and validates one."""

    model: ModelConfig
    peft: LoraConfig | None
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    data: DataConfig
    strategy: StrategyConfig
    trainer: TrainerConfig
    optim: OptimConfig
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    checkpoint: CheckpointConfig
    feature_cache: FeatureCacheConfig
    generation: GenerationConfig
    logger: LoggerConfig
    seed: int
    run_dir: str
    cache_dir: str
    metrics: dict[str, dict[str, Any]] = field(default_factory=dict, hash=False)  # user-defined
    first_stage: dict[str, Any] = field(default_factory=dict, hash=False)  # its overrides

    def __post_init__(self) -> None:
        """Gives `data` the subclass for the objective's records, as readers get only `data`."""
        kinds = {
            kind.holds: kind for kind in (DataConfig, PairsConfig, FeedbackConfig, PromptsConfig)
        }
        if not isinstance(self.data, QuestionsConfig):
            object.__setattr__(
                self, "data", kinds[self.objective.requirements.records](**vars(self.data))
            )

    def for_teacher(self, model: ModelConfig) -> "RunConfig":
        """Returns the config for a frozen teacher `model` on this run's ranks.

        It is compiled and quantized like the student, but has separate pipeline stage sizes.
        """
        student, experts = self.model, self.strategy.expert_model_parallel_size
        strategy = replace(
            self.strategy,
            pipeline_num_layers=PipelineLayers(vision=None, decoder=None),
            expert_model_parallel_size=experts if model.decoder.num_experts else 1,
        )
        shared_keys = "compile", "attention_backend", "quantize", "quantize_parts", "int8_parts"
        model = replace(model, freeze=PARTS, **{key: getattr(student, key) for key in shared_keys})
        model = replace(model, merge_adapters=student.merge_adapters and not student.quantize)
        return replace(self, model=model, strategy=strategy, peft=None, objective=ObjectiveConfig())

    @property
    def reference(self) -> Literal["weights", "log_probs"] | None:
        """How the reference model is kept: as `weights`, as precomputed `log_probs`, or None."""
        needs = self.objective.requirements
        if not needs.reference:
            return None
        can_precompute = (needs.records, needs.reference) == ("pairs", "sequence")
        can_precompute &= not self.data.augment  # which shows other images in each epoch
        return "log_probs" if can_precompute and not self.peft else "weights"

    @property
    def tools(self) -> ToolSettings | None:
        """The tools that the model may call: those of the rollouts, or else of `generation`."""
        if rollouts := self.objective.requirements.rollouts:
            return rollouts.tools
        return ToolSettings.read(self.generation, "generation")

    @property
    def data_parallel_size(self) -> int:
        """The number of model replicas, which each get different samples."""
        return self.trainer.world_size // self.strategy.ranks_per_replica

    @property
    def is_fully_sharded(self) -> bool:
        """Whether FSDP is in use. One process has nothing to shard, so it runs without."""
        return self.strategy.fsdp and self.trainer.world_size > 1

    @property
    def trained_in_full(self) -> tuple[Part, ...]:
        """The parts whose weights are all trained, without adapters."""
        if self.peft:
            return self.peft.train_in_full
        return tuple(part for part in PARTS if part not in self.model.freeze)

    @property
    def trained_parts(self) -> tuple[Part, ...]:
        """The parts in which anything is trained, adapters and new tokens' rows included."""
        trained = [*self.trained_in_full, *(self.peft.parts if self.peft else ())]
        trained += ["decoder"] if self.new_rows else []
        return tuple(part for part in PARTS if part in trained)

    @property
    def new_rows(self) -> tuple[int, ...]:
        """The token ids whose rows are trained apart from a frozen embedding and output layer."""
        return () if "decoder" in self.trained_in_full else self.model.add_token_ids

    @property
    def quantized_parts(self) -> dict[Part, Quantization]:
        """The quantization of each part whose linear weights are quantized."""
        model, frozen = self.model, [part for part in PARTS if part not in self.trained_in_full]
        if not model.quantize:
            return {}
        parts, int8_parts = model.quantize_parts or frozen, model.int8_parts or ()
        return {part: "int8" if part in int8_parts else model.quantize for part in parts}

    @property
    def saves_only_trained(self) -> bool:
        """Whether checkpoints refer to the base model, instead of holding its frozen weights."""
        return bool(self.peft or self.model.quantize)

    @property
    def has_dropout(self) -> bool:
        """Whether any trained part has dropout. Frozen parts run without it."""
        stacks = self.model.stacks
        in_layers = any(stacks[part].has_dropout for part in self.trained_parts if part in stacks)
        return in_layers or bool(self.peft and self.peft.dropout)


class AnsweringConfig(RunConfig):
    """Marks the config of a command that only generates, so it gets no checks for training."""
