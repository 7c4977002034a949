"""Validates a model's architecture and its gradient checkpointing settings."""

from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.config.parts import DecoderConfig, StackConfig, VisionConfig


def check_model(model: ModelConfig) -> None:
    """Raises a `UserError` for an architecture that cannot be built."""
    for spec in model.sublayers:
        spec.check()
    model.connector.check()
    for stack in model.stacks.values():
        require(
            (stack.normalization, stack.transformer_block_type)
            != ("ZeroCenteredRMSNorm", "normformer"),
            f"{stack.key}.transformer_block_type=normformer needs LayerNorm or RMSNorm.",
        )
    _check_vision(model.vision, model.merge_size, _may_have_margin(model))
    for name in ("center_crop", "naflex"):
        require(
            model.family == "composed" or not getattr(model.vision, name),
            f"model.vision.{name} is for model=composed. Remove it.",
        )
    _check_decoder(model.decoder)
    require(
        len(model.taps) <= model.decoder.depth,
        f"model.vision.deepstack_layers has {len(model.taps)} taps, but the decoder has only "
        f"{model.decoder.depth} layers to add them to. List fewer.",
    )
    for part in ("vision", "decoder"):
        require(
            model.family == "composed" or not getattr(model, part).pretrained,
            f"model.{part}.pretrained is for model=composed. Here, use model.pretrained.",
        )


def check_recompute(model: ModelConfig) -> None:
    """Raises a `UserError` for recompute settings of a stack that contradict each other."""
    for stack in model.stacks.values():
        _check_stack_recompute(stack.key, stack)


def _may_have_margin(model: ModelConfig) -> bool:
    """Returns whether images may end in less than a patch, as some published encoders' do."""
    is_pretrained = model.family == "composed" and (model.pretrained or model.vision.pretrained)
    has_published_size = is_pretrained and not model.vision.interpolates_positions
    return bool(model.tiled_image_size or has_published_size)


def _check_vision(vision: VisionConfig, merge_size: int, may_have_margin: bool) -> None:
    for name in ("image_mean", "image_std"):
        require(len(getattr(vision, name)) == 3, f"model.vision.{name} must list 3 values, R G B.")
    _check_layer_indexes(vision, "full_attention_layers")
    _check_layer_indexes(vision, "deepstack_layers")
    taps = list(vision.deepstack_layers)
    require(
        taps == sorted(set(taps)),
        f"model.vision.deepstack_layers is {taps}. List each layer once, in rising order.",
    )
    _check_depends_on(vision, "full_attention_layers", "window_size")
    if vision.position_interpolation != VisionConfig.position_interpolation:
        _check_depends_on(vision, "position_interpolation", "position_table_size")
    require(
        not (vision.prefix_tokens and (vision.window_size or vision.axial_positions)),
        "model.vision.class_token and num_register_tokens do not work with window_size or "
        "axial_positions. Remove one or the other.",
    )
    margin = vision.image_size % vision.patch_size if may_have_margin else 0  # it is cut off
    unit = vision.patch_size * max(merge_size, vision.spatial_merge_size)
    require(
        (vision.image_size - margin) % unit == 0,
        f"model.vision.image_size ({vision.image_size}) must be a multiple of {unit}, the patch "
        "size times the side of the squares that the connector merges.",
    )
    require(
        vision.image_size or vision.spatial_merge_size % merge_size == 0,
        f"model.vision.spatial_merge_size ({vision.spatial_merge_size}) must be a multiple of "
        f"model.connector.merge_size ({merge_size}) when images keep their shape.",
    )
    unit = vision.patch_size * vision.spatial_merge_size
    require(
        (vision.window_size or 0) % unit == 0,
        f"model.vision.window_size ({vision.window_size}) must be a multiple of {unit} pixels.",
    )
    require(
        not vision.rotary_base or vision.head_size % 4 == 0,
        f"model.vision.rotary_base needs a head size that is a multiple of 4, not "
        f"{vision.head_size}. Change model.vision.hidden_size or num_attention_heads.",
    )


def _check_decoder(decoder: DecoderConfig) -> None:
    require(
        decoder.rotary_size and decoder.rotary_size % 2 == 0,
        f"Rotary positions need an even head size, and the decoder's is {decoder.rotary_size}. "
        "Change model.decoder.hidden_size, num_attention_heads or kv_channels.",
    )
    if (sections := decoder.mrope_section) is not None:
        require(
            len(sections) == 3 and sum(sections) == decoder.rotary_size // 2,
            f"model.decoder.mrope_section is {list(sections)}. It must be three numbers that sum "
            f"to {decoder.rotary_size // 2}, half of a head's rotary dimensions.",
        )
    _check_depends_on(decoder, "mrope_interleaved", "mrope_section")
    _check_layer_indexes(decoder, "sliding_window_layers")
    _check_depends_on(decoder, "sliding_window_layers", "sliding_window")
    _check_depends_on(decoder, "sliding_window", "sliding_window_layers")
    _check_depends_on(decoder, "bidirectional_images", "sliding_window")
    require(
        decoder.moe_aux_loss_coeff is None or decoder.num_experts,
        "model.decoder.moe_aux_loss_coeff does nothing in a model with no experts. Remove it.",
    )
    if (scaling := decoder.rope_scaling) and scaling.type in ("yarn", "llama3"):
        require(
            scaling.original_max_position_embeddings,
            f"{scaling.type} scaling needs "
            "model.decoder.rope_scaling.original_max_position_embeddings. Set it.",
        )


def _check_depends_on(stack: StackConfig, name: str, needed: str) -> None:
    """Raises a `UserError` if the key `name` is set but the key `needed` is not."""
    if getattr(stack, name) and not getattr(stack, needed):
        raise UserError(
            f"{stack.key}.{name} does nothing without {stack.key}.{needed}. Set both, or neither."
        )


def _check_layer_indexes(stack: StackConfig, name: str) -> None:
    layers, last = list(getattr(stack, name)), stack.depth - 1
    require(
        all(layer <= last for layer in layers),
        f"{stack.key}.{name} is {layers}, but the layers are numbered from 0 to {last}. "
        "List only those.",
    )


def _check_stack_recompute(key: str, stack: StackConfig) -> None:
    for name in stack.full_recompute_keys:
        require(
            stack.recompute_granularity == "full",
            f"{key}.{name} does nothing without {key}.recompute_granularity=full.",
        )
    split = list(stack.custom_recompute_split or ())
    if stack.recompute_method != "custom":
        require(
            not split,
            f"{key}.custom_recompute_split does nothing without {key}.recompute_method=custom.",
        )
        return
    require(
        stack.recompute_num_layers is None,
        f"{key}.recompute_num_layers does nothing with recompute_method=custom. Remove it.",
    )
    require(
        split and split == sorted(set(split)) and split[-1] == stack.depth,
        f"{key}.custom_recompute_split must list increasing layer counts that end at the depth, "
        f"{stack.depth}; it is {split or 'unset'}.",
    )
