"""Rejects the settings that only the other backend has."""

from dataclasses import fields

from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.files import packaged_settings
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.config.run import RunConfig
from nemo_vlm.models.registry import LORA_MODULES

_TRANSFORMERS_ONLY = ("trust_remote_code", "image_processor", "video_processor")
_NATIVE_MODEL_KEYS = ("tokens_per_second", "tiled_image_size", "do_image_splitting")
_NATIVE_PART_KEYS = (
    *("recompute_method", "recompute_num_layers", "custom_recompute_split"),
    *("distribute_saved_activations", "cpu_offloading", "fp8", "fp32_residual_connection"),
    *("hidden_dropout", "attention_dropout", "ffn_dropout", "moe_aux_loss_coeff"),
    *("init_method_std", "position_init_std", "output_layer_init_std"),
)
_NATIVE_LAYOUTS = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size"),
    *("context_parallel_size", "expert_model_parallel_size"),
)
_NATIVE = "needs a native model, and transformers runs this one."


def check_backend(config: RunConfig) -> None:
    """Raises a `UserError` for a setting that the run's backend does not have."""
    model = config.model
    if model.backend != "auto":
        require(
            model.uses_transformers == (model.backend == "transformers"),
            f"model.backend={model.backend} cannot load a run of the other backend. Export it "
            "first, or leave model.backend unset."
            if model.pretrained
            else "model.backend=transformers needs a checkpoint. Use model=auto model.pretrained=.",
        )
    if model.uses_transformers:
        _check_transformers_model(model)
        return
    for key in _TRANSFORMERS_ONLY:
        require(
            not getattr(model, key),
            f"model.{key} does nothing in a native model. Remove it, or add "
            "model.backend=transformers.",
        )
    for module in (config.peft and config.peft.modules) or ():
        require(
            module in LORA_MODULES,
            f"peft.modules cannot be {module!r}. Choose from {', '.join(LORA_MODULES)}.",
        )


def _check_transformers_model(model: ModelConfig) -> None:
    require(
        model.pretrained, "model.backend=transformers needs a checkpoint. Set model.pretrained."
    )
    require(model.compile is not True, f"model.compile {_NATIVE} Remove it.")
    for key in _changed(model, _NATIVE_MODEL_KEYS):
        raise UserError(
            f"model.{key} {_NATIVE} Use its processor's model.image_processor.* instead."
        )
    require(
        not model.connector.recompute_granularity,
        f"model.connector.recompute_granularity {_NATIVE} Remove it.",
    )
    for part, stack in model.stacks.items():
        for key in _changed(stack, _NATIVE_PART_KEYS):
            raise UserError(f"model.{part}.{key} {_NATIVE} Remove it.")
        require(
            stack.recompute_granularity != "selective",
            f"model.{part}.recompute_granularity=selective {_NATIVE} Use full.",
        )


def check_backend_layout(config: RunConfig) -> None:
    """Raises a `UserError` for a parallel layout that the run's backend does not have."""
    strategy = config.strategy
    for key in _NATIVE_LAYOUTS if config.model.uses_transformers else ():
        require(
            getattr(strategy, key) == 1,
            f"strategy.{key} {_NATIVE} Remove it. To spread the model over the devices, use "
            "strategy.fsdp=true.",
        )
    if not strategy.fsdp:
        return
    require(
        config.model.uses_transformers,
        "strategy.fsdp shards only the transformers backend. Add model.backend=transformers, or "
        "split the native model with the layout that nemo-vlm-plan finds.",
    )
    require(
        not config.model.quantize,
        "strategy.fsdp cannot shard quantized weights. Remove it, or model.quantize.",
    )
    for key in ("use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather"):
        require(
            getattr(strategy, key) == packaged_settings("config")["strategy"][key],
            f"strategy.{key} does nothing with strategy.fsdp, which does that itself. Remove it.",
        )


def _changed(section: object, keys: tuple[str, ...]) -> list[str]:
    """Returns those of the keys that a config section has, and that are not at their default."""
    known = (field for field in fields(section) if field.name in keys)  # type: ignore[arg-type]
    return [field.name for field in known if getattr(section, field.name) != field.default]
