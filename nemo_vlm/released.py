"""Keeps the names of earlier releases importable. Nothing in the package uses them."""

import sys
from collections.abc import Sequence
from functools import cache, partial, wraps
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from inspect import signature
from types import ModuleType
from typing import Any

MODULES = {
    **{
        f"commands.{m}": f"launcher.{m}"
        for m in ("cluster", "console", "launch", "rank", "requeue")
    },
    **{
        f"training.{m}": f"reporting.{m}"
        for m in ("loggers", "overview", "reports", "wandb_logger")
    },
    **{f"training.callbacks.{m}": f"reporting.{m}" for m in ("answers", "metrics", "terminal")},
    **{f"training.{m}": f"run_folder.{m}" for m in ("folder", "identity", "secrets")},
    **{f"training.{m}": f"verification.{m}" for m in ("comparison", "tracing")},
    "data.demand": "data.sample_sizes",
    "data.formats.rows": "data.formats.flat",
    "families.resolve": "resolve",
    "inference.loading": "building",
    "nn.product": "nn.matmul",
    "nn.vocabulary": "nn.embedding",
    "parallel.pieces": "parallel.sharding",
    "parallel.rows": "parallel.mappings",
    "parallel.waiting": "parallel.collectives",
    "planning.demand": "planning.sample_sizes",
    "training.printable": "printable",
    "training.rows": "run_folder.jsonl",
}

_READERS = "data.formats.released."

# By today's module. A name that went to another module comes after that module's.
NAMES = {
    "checkpoint.tensors": {"load_pieces": "load_shards"},
    "data.cache": {"write_whole": "write_atomically"},
    "data.encoder": {"Encoder": "SampleEncoder"},
    "data.formats.flat": {name: _READERS + name for name in ("other_media", "row_messages")},
    "data.formats.messages": {"read_messages": _READERS + "read_messages"},
    "data.formats.tags": {"place_objects": _READERS + "place_objects"},
    "data.formats.turns": {"assemble": _READERS + "assemble"},
    "data.formats.values": {"with_plain_keys": _READERS + "with_plain_keys"},
    "data.sample": {"View": "VisionInput"},
    "data.sample_sizes": {"measure_demand": "measure_sample_sizes"},
    "families.media": {
        "RULES": "families.registry.RULES",
        "media_rules": "families.registry.media_rules",
        "CountTokens": "families.media.layout.CountTokens",
        "MediaRules": "families.media.rules.MediaRules",
        "SmolVLMRules": "families.media.smolvlm.SmolVLMRules",
        **{f"Qwen{n}Rules": f"families.media.qwen.Qwen{n}Rules" for n in (2, 25, 3)},
    },
    "families.media.layout": {"Cut": "VisionTransform", "Run": "VisualTokenRun"},
    "hf.weights": {"ORIGIN": "families.lineage.ORIGIN"},
    "inference.api": {"pose": "build_question"},
    "launcher.cluster": {"Placement": "LocalRanks", "place": "local_ranks"},
    "launcher.console": {"calm": "configure_console"},
    "launcher.rank": {"Ending": "RankResult"},
    "models.chunk": {"Outcome": "ModelOutput"},
    "models.model": {"TIED": "models.parallelize.TIED"},
    "nn.attention": {"Sight": "AttentionMetadata"},
    "nn.dropout": {"divided_dropout": "tensor_parallel_dropout"},
    "nn.embedding": {"Vocabulary": "VocabParallelEmbedding"},
    "nn.matmul": {"product": "linear"},
    "nn.norms": {"DividedNorm": "TensorParallelNorm"},
    "nn.setup": {"Setup": "ModelSetup"},
    "nn.weights": {"placements": "sharded_parameters"},
    "parallel.groups": {"join": "initialize_model_parallel"},
    "parallel.mappings": {"share": "own_shard"},
    "parallel.sharding": {"Piece": "Shard", "Placement": "ShardedParameter"},
    "planning.layers": {
        "Use": "MemoryUsage",
        "Layers": "ActivationSizer",
        "in_turn": "sequential_usage",
    },
    "planning.sample_sizes": {"Demand": "SampleSizes", "worst_demand": "worst_sample_sizes"},
}

# The members of classes, by today's module and class. Constructors take the old names too.
MEMBERS = {
    **{
        owner: {"place": "sharded_parameters"}
        for owner in (
            *("models.connectors.custom.CustomConnector", "models.connectors.perceiver.Perceiver"),
            *("models.vision.encoder.VisionEncoder", "nn.embedding.VocabParallelEmbedding"),
            *("nn.attention.Attention", "nn.linear.ColumnLinear", "nn.linear.RowLinear"),
            *("nn.lora.ColumnAdapter", "nn.lora.RowAdapter", "nn.norms.TensorParallelNorm"),
        )
    },
    "data.pack.Pack": {"view_samples": "grid_samples"},
    "data.pixels.Source": {"cuts": "transforms"},
    "data.sample.Sample": {"views": "vision_inputs", "view_rows": "vision_rows"},
    "data.sample.VisionInput": {"cut": "transform"},
    "data.steps.Steps": {"share": "rank_samples"},
    "families.media.layout.Layout": {"cuts": "transforms"},
    "families.media.rules.MediaRules": {"cut": "transform"},
    "models.model.Model": {"pieces": "shards", "placements": "sharded_parameters"},
    "parallel.sharding.ShardedParameter": {
        **{"pieces": "shards", "divided": "tensor_parallel"},
        **{"whole": "replicated", "shared": "split"},
    },
    "planning.layers.ActivationSizer": {
        **{"whole": "replicated", "divided": "sharded", "size": "element_size"},
        **{"tensor": "tp_size", "context": "cp_size", "sequence": "sp_size"},
        **{"trained": "weights_trained", "drops": "has_dropout"},
    },
    "planning.sample_sizes.Example": {"cuts": "transforms"},
    "planning.search.Planner": {"demand": "sample_sizes"},
    "planning.step_time.StepTimer": {"demand": "sample_sizes"},
    "training.optimizer.Optimizer": {"pieces": "shards"},
}

# The other keyword arguments, by today's module and function. No model calls these in a step.
KEYWORDS = {
    "checkpoint.saving": {"Save.request": {"pieces": "shards"}},
    "checkpoint.tensors": {"load_shards": {"pieces": "shards"}},
    "data.encoder": {"SampleEncoder.pictures": {"view": "vision_input"}},
    "data.media.clips": {"Timeline.__init__": {"quarter_turns": "turn"}},
    "data.pixels": {"read_pictures": {"cuts": "transforms"}},
    "hf.load": {"load_weights": {"pieces": "shards"}},
    "models.model": {
        "Model.replica": {"placement": "sharded", "divided_by_data": "sharded_by_data"}
    },
    "nn.lora": {"is_adapter": {"placement": "sharded"}},
    "planning.memory": {"estimate_memory": {"demand": "sample_sizes"}},
}


class Finder:
    """Goes first in `sys.meta_path`, and takes only the modules that the tables name."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        package, _, short = name.partition(".")
        if package != "nemo_vlm":
            return None
        if short in MODULES:
            return ModuleSpec(name, _Moved(name, ""))
        homes = {*NAMES, *KEYWORDS, *(key.rpartition(".")[0] for key in MEMBERS)}
        if short in homes and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _WithOldNames(name, spec.origin)
            return spec
        return None


class _Moved(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        new = MODULES[self.name.removeprefix("nemo_vlm.")]
        sys.modules[self.name] = import_module(f"nemo_vlm.{new}")


class _WithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        short = self.name.removeprefix("nemo_vlm.")
        vars(module)["__getattr__"] = partial(_old_name, short)
        for key, members in MEMBERS.items():
            home, _, owner = key.rpartition(".")
            if home == short:
                _add_members(getattr(module, owner), members)
        for key, keywords in KEYWORDS.get(short, {}).items():
            owner, _, name = key.rpartition(".")
            _accept(getattr(module, owner) if owner else module, name, keywords)
        if short == "planning.layers":
            _accept_stacks(module.ActivationSizer)


def _old_name(module: str, name: str) -> Any:
    if name not in NAMES.get(module, ()):
        raise AttributeError(f"module 'nemo_vlm.{module}' has no attribute {name!r}")
    if name == "Sight":
        _accept_sight()
    home, _, new = NAMES[module][name].rpartition(".")
    return getattr(import_module(f"nemo_vlm.{home or module}"), new)


class _Alias:
    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type) -> Any:
        return getattr(owner if instance is None else instance, self.name)

    def __set__(self, instance: Any, value: Any) -> None:
        setattr(instance, self.name, value)


def _add_members(owner: type, members: dict[str, str]) -> None:
    for old, new in members.items():
        setattr(owner, old, _Alias(new))
    if signature(owner).parameters.keys() & members.values():
        _accept(owner, "__init__", members)


def _accept(owner: Any, name: str, keywords: dict[str, str]) -> None:
    """Lets a function take old keywords. They win, since `dataclasses.replace` passes both."""
    function = getattr(owner, name)

    @wraps(function)
    def renaming(*arguments: Any, **named: Any) -> Any:
        for old in keywords.keys() & named:
            named[keywords[old]] = named.pop(old)
        return function(*arguments, **named)

    setattr(owner, name, renaming)


@cache
def _accept_sight() -> None:
    """Wraps the layers only for a program that imports `Sight`, as every step calls them."""
    layer = import_module("nemo_vlm.nn.layer")
    for owner in layer.Attention, layer.Layer:
        _accept(owner, "forward", {"sight": "metadata"})


def _accept_stacks(owner: Any) -> None:
    """Lets `Layers` size the standard layer from a stack's config, where it now takes specs."""
    specs, by_spec = import_module("nemo_vlm.config.layers"), owner.layer

    def mlp(self: Any, stack: Any, rows: float) -> Any:
        return self.sublayer(specs.MLPSpec(stack=stack), specs.LayerInput(rows))

    def inputs(rows: float, keys: float, reach: float, rotary: bool) -> Any:
        return specs.LayerInput(rows, keys, reach, rotary)

    def attention(self: Any, stack: Any, *sizes: Any, **named: Any) -> Any:
        return self.sublayer(specs.AttentionSpec(stack=stack), inputs(*sizes, **named))

    def by_stack(self: Any, stack: Any, *sizes: Any, mlp_rows: Any = None, **named: Any) -> Any:
        spec = specs.LayerSpec(specs.AttentionSpec(stack=stack), specs.MLPSpec(stack=stack))
        return by_spec(self, spec, inputs(*sizes[:4], **named), *sizes[4:] or [mlp_rows])

    @wraps(by_spec)
    def layer(self: Any, *arguments: Any, **named: Any) -> Any:
        is_stack = isinstance(arguments[0] if arguments else named.get("stack"), specs.StackConfig)
        return (by_stack if is_stack else by_spec)(self, *arguments, **named)

    owner.mlp, owner.attention, owner.layer = mlp, attention, layer
