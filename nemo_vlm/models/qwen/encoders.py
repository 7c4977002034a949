"""Describes Qwen's vision encoders without their mergers, as parts of exported composed models."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nemo_vlm.models.architecture import Architecture, PartWriter, Settings
from nemo_vlm.models.hf_config import HFConfig
from nemo_vlm.models.qwen.qwen2_5_vl import QWEN2_5_VL
from nemo_vlm.models.qwen.qwen2_vl import QWEN2_VL
from nemo_vlm.models.qwen.qwen3_vl import QWEN3_VL
from nemo_vlm.nn.connectors.merger.spec import MergerConfig

if TYPE_CHECKING:
    from nemo_vlm.config.model import ModelConfig
    from nemo_vlm.config.run import DataConfig

_NO_PIXEL_LIMIT = 2**40


def _encoder_of(whole: Architecture) -> Architecture:
    """Returns the architecture of a Qwen family's vision encoder alone."""
    writer, family = whole.writer, whole.family
    assert writer and family
    model_type = f"{family}_vision"

    def as_family(model: ModelConfig) -> ModelConfig:
        """Returns the model that the family's writer expects around this encoder."""
        merger = MergerConfig(merge_size=model.vision.spatial_merge_size)
        vision = replace(model.vision, deepstack_layers=())
        return replace(model, family=family, vision=vision, connector=merger)

    def read(config: HFConfig, processor: HFConfig) -> Settings:
        """Converts the encoder's config to `model.vision` settings."""
        nested = replace(config, values={"vision_config": config.values})
        return {"model": {"vision": whole.read(nested, processor)["model"]["vision"]}, "data": {}}

    def write(model: ModelConfig) -> dict[str, Any]:
        """Returns the config of transformers' encoder."""
        return {"model_type": model_type} | writer.config(as_family(model), {})["vision_config"]

    def write_processor(model: ModelConfig, data: DataConfig) -> dict[str, Any]:
        """Returns the image processor's config, with the run's pixel limits."""
        processor = writer.processors(as_family(model))["preprocessor_config.json"]
        del processor["processor_class"]
        most = data.max_pixels or _NO_PIXEL_LIMIT
        square = (model.vision.patch_size * model.vision.spatial_merge_size) ** 2
        least = max(min(data.min_pixels or 0, most), square)
        return processor | {"size": {"shortest_edge": least, "longest_edge": most}}

    return Architecture(
        model_types=(model_type,),
        parts=("vision",),
        read=read,
        names={name: hf for name, hf in whole.names.items() if name.startswith("vision.")},
        roots={"vision": ("",)},
        patch_dimensions=whole.patch_dimensions,
        part_writer=PartWriter(config=write, image_processor=write_processor),
    )


QWEN_ENCODERS = tuple(map(_encoder_of, (QWEN2_VL, QWEN2_5_VL, QWEN3_VL)))
