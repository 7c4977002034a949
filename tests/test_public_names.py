"""The names that the docs and examples show stay importable from the modules that they name."""

from importlib import import_module

import pytest

PUBLIC = {
    "nemo_vlm": "Float16Module MegatronStrategy Objective Perceiver PerceiverConfig UserError "
    "VLMDataModule VLMModule VisionConfig VisionEncoder evaluate load load_config train",
    "nemo_vlm.checkpoint.tensors": "Reader",
    "nemo_vlm.config.errors": "require",
    "nemo_vlm.config.layers": "FeedForwardSpec MemoryUsage MixerSpec Weight linear",
    "nemo_vlm.nn.decode_step": "DecodeStep",
    "nemo_vlm.nn.kv_cache": "Prefill",
    "nemo_vlm.nn.linear": "ColumnLinear RowLinear",
    "nemo_vlm.nn.opaque": "opaque",
    "nemo_vlm.objectives": "DPO GRPO Distillation Objective Requirements RolloutSettings",
    "nemo_vlm.parallel.mappings": "to_device",
    "nemo_vlm.parallel.sharding": "ShardedParameter",
    "nemo_vlm.planning.shapes": "weight_shapes",
    "nemo_vlm.reporting.reports": "StepCallback",
}


@pytest.mark.parametrize("module", PUBLIC)
def test_a_documented_name_keeps_its_module(module):
    found = import_module(module)
    assert [name for name in PUBLIC[module].split() if not hasattr(found, name)] == []
