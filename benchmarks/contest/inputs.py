"""Our samples as transformers takes them, decoded before its clock starts."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoImageProcessor

from nemo_vlm.config.run import RunConfig
from nemo_vlm.data.batching.packing import pack
from nemo_vlm.data.batching.pixels import with_pixels
from nemo_vlm.data.conversation import Video
from nemo_vlm.data.encoding.sample import Sample, VisionInput
from nemo_vlm.data.media.decode import read_image

IGNORED = -100


def batch(samples: Sequence[Sample], config: RunConfig, prompts: bool = False) -> dict[str, Tensor]:
    """One padded micro-batch. Prompts are padded on the left, and have no labels."""

    def padded(rows: list[Tensor], value: int = 0) -> Tensor:
        side = "left" if prompts else "right"
        return pad_sequence(rows, batch_first=True, padding_value=value, padding_side=side)

    tokens = [torch.tensor(sample.tokens) for sample in samples]
    inputs = {
        "input_ids": padded(tokens),
        "attention_mask": padded([torch.ones_like(row) for row in tokens]),
    }
    if not prompts:
        inputs["labels"] = padded([_labels(sample) for sample in samples], IGNORED)
    if config.model.uses_transformers:
        processor = AutoImageProcessor.from_pretrained(config.model.pretrained)
        members = (m for sample in samples for t in sample.transforms for m in t.members)
        pictures = [read_image(member.media) for member in members]
        return inputs | {"pixel_values": processor(pictures, return_tensors="pt").pixel_values}
    vision_inputs = [_vision_inputs(sample, config) for sample in samples]
    if config.model.family == "smolvlm":
        tiles = [torch.stack([_tile(patches) for _, patches in own]) for own in vision_inputs]
        return inputs | {"pixel_values": pad_sequence(tiles, batch_first=True)}
    inputs["mm_token_type_ids"] = padded([_token_types(sample) for sample in samples])
    return inputs | _qwen_media(
        [vision_input for own in vision_inputs for vision_input in own], config
    )


def _labels(sample: Sample) -> Tensor:
    labels = torch.full((len(sample),), IGNORED)
    labels[sample.label_rows + 1] = torch.tensor(sample.targets)
    return labels


def _token_types(sample: Sample) -> Tensor:
    types = torch.zeros(len(sample), dtype=torch.int64)
    for vision_input, rows in zip(sample.vision_inputs, sample.vision_rows, strict=True):
        types[rows] = 2 if isinstance(vision_input.media, Video) else 1
    return types


def _vision_inputs(sample: Sample, config: RunConfig) -> list[tuple[VisionInput, Tensor]]:
    """With normalized patches: `[slices, rows, columns, channels, frames, side, side]`."""
    vision = config.model.vision
    (alone,) = pack([sample], config.data)
    pixels = torch.tensor(with_pixels(alone, [sample], vision).pixels)
    pixels = pixels.view(-1, 3, vision.temporal_patch_size, vision.patch_size, vision.patch_size)
    mean, std = (torch.tensor(v).view(3, 1, 1, 1) for v in (vision.image_mean, vision.image_std))
    each = ((pixels / 255 - mean) / std).split(
        [vision_input.transform.patches for vision_input in sample.vision_inputs]
    )
    return [
        (vision_input, patches.unflatten(0, vision_input.transform.grid))
        for vision_input, patches in zip(sample.vision_inputs, each, strict=True)
    ]


def _tile(patches: Tensor) -> Tensor:
    """`[channels, height, width]`."""
    return patches[0, :, :, :, 0].permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)


def _qwen_media(
    vision_inputs: list[tuple[VisionInput, Tensor]], config: RunConfig
) -> dict[str, Tensor]:
    merge = config.model.merge_size
    rows: dict[str, list[Tensor]] = {}
    for vision_input, patches in vision_inputs:
        # Qwen keeps together the patches that become one token.
        blocks = patches.flatten(3).unflatten(2, (-1, merge)).unflatten(1, (-1, merge))
        values, grid = (
            blocks.transpose(2, 3).flatten(0, 4),
            torch.tensor([vision_input.transform.grid]),
        )
        own = {"pixel_values": values, "image_grid_thw": grid}
        if isinstance(vision_input.media, Video):
            own = {"pixel_values_videos": values, "video_grid_thw": grid}
            if config.model.family == "qwen2_5_vl":
                frames = vision_input.transform.frames
                count = len(frames) - (frames[-1] == frames[-2])  # an odd count repeats its last
                own["second_per_grid_ts"] = torch.tensor([2 * vision_input.media.duration / count])
        for name, tensor in own.items():
            rows.setdefault(name, []).append(tensor)
    return {name: torch.cat(tensors) for name, tensors in rows.items()}
