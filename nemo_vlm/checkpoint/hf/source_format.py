"""Finds what an export must preserve of the Hugging Face folder that the model came from.

That is each tensor's dtype, the layout of the experts, and the tensors that nemo-vlm does not
train. Checkpoints store all three, so the folder may be deleted. A LoRA checkpoint leaves the
untrained tensors in its base model.
"""

from dataclasses import dataclass, field
from pathlib import Path

from nemo_vlm.checkpoint.hf.bitsandbytes import ModelFolder
from nemo_vlm.checkpoint.hf.hf_weights import hf_tensor_layout, matching, transposed_experts
from nemo_vlm.checkpoint.hf.safetensors_io import TensorFolder, write_tensors
from nemo_vlm.checkpoint.pretrained.lineage import find_base, read_origin
from nemo_vlm.checkpoint.pretrained.sources import PretrainedModel
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.models.registry import architecture_of
from nemo_vlm.planning.shapes import Shapes, weight_shapes

UNTRAINED = "untrained.safetensors"  # in a checkpoint's assets


@dataclass(frozen=True)
class SourceFormat:
    """How the source folder stores its tensors. The defaults mean that there is no source.

    Attributes:
        dtypes: The safetensors dtype of each tensor, by its name in the source.
        transposed: The expert tensors that are stored as `[experts, inputs, outputs]`.
        untrained: The tensors that are only copied, each with the folder to read it from.
        shapes: For the transformers backend, the shape of each tensor.
    """

    dtypes: dict[str, str] | None = None
    transposed: list[str] | None = None
    untrained: dict[str, TensorFolder] = field(default_factory=dict)
    shapes: Shapes | None = None

    def write_untrained(self, file: Path) -> None:
        """Copies the untrained tensors into one safetensors file."""
        shapes = {name: files.shapes[name] for name, files in self.untrained.items()}
        dtypes = {name: files.dtypes[name] for name, files in self.untrained.items()}
        write_tensors(file, shapes, dtypes, lambda name: self.untrained[name].read(name))


def find_source_format(source: PretrainedModel, model: ModelConfig) -> SourceFormat:
    """Describes the Hugging Face folder behind `source`, following adapters and checkpoints."""
    if source.base:
        return find_source_format(source.base, model)
    if source.is_checkpoint:
        return recorded_source_format(source.folder, model)
    files = ModelFolder(source.folder)
    if model.uses_transformers:
        from nemo_vlm.checkpoint.hf.converted import FileLayout  # slow to import

        skipped: dict[str, TensorFolder] = dict.fromkeys(
            FileLayout(model, files.shapes).skipped, files
        )
        return SourceFormat(files.dtypes, untrained=skipped, shapes=files.shapes)
    if not (architecture := architecture_of(source.folder)):
        return SourceFormat(files.dtypes)
    roots = architecture.roots_in(files.shapes)
    hf_tensors = hf_tensor_layout(model, architecture, roots, weight_shapes(model))
    untrained = matching(files.shapes, architecture.untrained(model))
    transposed = transposed_experts(hf_tensors, architecture, files.shapes)
    return SourceFormat(files.dtypes, transposed, dict.fromkeys(untrained, files))


def recorded_source_format(checkpoint: Path, model: ModelConfig) -> SourceFormat:
    """Returns the description of the source folder that a checkpoint recorded."""
    assets, untrained = checkpoint / "assets", {}
    origin = read_origin(checkpoint)
    if origin["untrained"] and origin["fingerprint"]:  # only LoRA runs have one
        untrained = find_source_format(find_base(checkpoint)["connector"], model).untrained
    elif origin["untrained"]:
        files = TensorFolder(assets, [assets / UNTRAINED])
        untrained = dict.fromkeys(files.shapes, files)
    shapes = origin.get("shapes") and {name: tuple(s) for name, s in origin["shapes"].items()}
    return SourceFormat(origin["dtypes"], origin["transposed"], untrained, shapes)
