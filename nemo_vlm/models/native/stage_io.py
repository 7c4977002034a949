"""Joins everything that passes between pipeline stages into one tensor, and splits it again.

megatron-core backpropagates through only one tensor per stage. So the DeepStack features and other
tensors that later layers read are concatenated with the hidden state. So is the mask of samples
whose media could be read, which only the first stage knows.
"""

from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_vlm.config.layers import cross_layer_tensors
from nemo_vlm.config.model import ModelConfig
from nemo_vlm.data.batching.pack import Pack
from nemo_vlm.parallel.groups import ProcessGroups
from nemo_vlm.parallel.mappings import padded_length
from nemo_vlm.parallel.schedule import Shape
from nemo_vlm.planning.stages import Chunk

Shapes = list[tuple[int, int]]


def sent_shapes(model: ModelConfig, chunk: Chunk, pack: Pack, groups: ProcessGroups) -> Shapes:
    """Returns the shape of each tensor that `chunk` sends to the next stage."""
    vision_done, decoder_done, decoder = chunk.vision.stop, chunk.decoder.stop, model.decoder
    if not (len(pack.grids) or decoder_done):
        return []
    if vision_done < model.vision.depth:
        taps = sum(layer < vision_done for layer in model.taps)
        prefix_rows = model.vision.prefix_tokens * int(pack.grids[:, 0].sum())
        rows, width = pack.patches + prefix_rows, model.vision.hidden_size
    else:
        taps = len(model.taps[decoder_done : decoder.depth]) if len(pack.grids) else 0
        rows = len(pack.label_rows if decoder_done == decoder.depth else pack.tokens)
        width = decoder.hidden_size
    rows = padded_length(rows, groups)
    tp_size = groups.tensor.size()
    cross_layer = cross_layer_tensors(decoder, decoder_done, tp_size) if decoder_done else {}
    return [(rows // groups.rows.size(), width)] * (1 + taps) + [
        (rows // (groups.context if tensor.tensor_parallel else groups.rows).size(), tensor.columns)
        for tensor in cross_layer.values()
    ]


def bundle_shape(model: ModelConfig, chunk: Chunk, pack: Pack, groups: ProcessGroups) -> Shape:
    """Returns the shape of the joined tensor that `chunk` sends to the next stage."""
    return 1, 1, sum(map(prod, sent_shapes(model, chunk, pack, groups))) + len(pack.samples) + 1


def bundle(tensors: list[Tensor], sample_mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Flattens and joins the tensors and the mask. One extra value keeps the result non-empty."""
    parts = *tensors, F.pad(sample_mask, (0, 1))
    return torch.cat([part.to(dtype).flatten() for part in parts]).view(1, 1, -1)


def unbundle(joined: Tensor, shapes: Shapes, samples: int) -> tuple[list[Tensor], Tensor]:
    """Inverts `bundle`, and returns the tensors and the `[samples]` mask."""
    *parts, flags = joined.flatten().split([*map(prod, shapes), samples + 1])
    return list(map(Tensor.view, parts, shapes)), flags.detach()[:samples]
