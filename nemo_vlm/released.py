"""Keeps the names of earlier releases importable. Nothing in the package uses them."""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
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
    },
    "families.media.layout": {"Cut": "VisionTransform", "Run": "VisualTokenRun"},
    "hf.weights": {"ORIGIN": "families.lineage.ORIGIN"},
    "launcher.cluster": {"Placement": "LocalRanks", "place": "local_ranks"},
    "models.chunk": {"Outcome": "ModelOutput"},
    "models.model": {"TIED": "models.parallelize.TIED"},
    "nn.attention": {"Sight": "AttentionMetadata"},
    "nn.dropout": {"divided_dropout": "tensor_parallel_dropout"},
    "nn.embedding": {"Vocabulary": "VocabParallelEmbedding"},
    "nn.matmul": {"product": "linear"},
    "nn.norms": {"DividedNorm": "TensorParallelNorm"},
    "nn.weights": {"placements": "sharded_parameters"},
    "parallel.groups": {"join": "initialize_model_parallel"},
    "parallel.sharding": {"Piece": "Shard", "Placement": "ShardedParameter"},
    "planning.layers": {"Use": "MemoryUsage"},
    "planning.sample_sizes": {"Demand": "SampleSizes", "worst_demand": "worst_sample_sizes"},
}

# The members of classes, by today's module and class.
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
    "families.media.layout.Layout": {"cuts": "transforms"},
    "families.media.rules.MediaRules": {"cut": "transform"},
    "models.model.Model": {"pieces": "shards", "placements": "sharded_parameters"},
    "parallel.sharding.ShardedParameter": {
        **{"pieces": "shards", "divided": "tensor_parallel"},
        **{"whole": "replicated", "shared": "split"},
    },
    "planning.layers.Layers": {"whole": "replicated", "divided": "sharded"},
    "planning.sample_sizes.Example": {"cuts": "transforms"},
    "planning.search.Planner": {"demand": "sample_sizes"},
    "planning.step_time.StepTimer": {"demand": "sample_sizes"},
    "training.optimizer.Optimizer": {"pieces": "shards"},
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
        has_old_names = short in NAMES or any(key.rpartition(".")[0] == short for key in MEMBERS)
        if has_old_names and (spec := PathFinder.find_spec(name, path)) and spec.origin:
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
            for old, new in members.items() if home == short else ():
                setattr(getattr(module, owner), old, _Alias(new))


def _old_name(module: str, name: str) -> Any:
    if name not in NAMES.get(module, ()):
        raise AttributeError(f"module 'nemo_vlm.{module}' has no attribute {name!r}")
    home, _, new = NAMES[module][name].rpartition(".")
    return getattr(import_module(f"nemo_vlm.{home or module}"), new)


class _Alias:
    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type) -> Any:
        return getattr(owner if instance is None else instance, self.name)
