"""The one tensor that passes between pipeline stages.

megatron-core follows the gradient of only one, so the deepstack taps travel joined to the hidden
state. So does the word on which samples' media could be read, which only the first stage knows.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_vlm.config.model import ModelConfig
from nemo_vlm.data.pack import Pack
from nemo_vlm.parallel.groups import Groups
from nemo_vlm.parallel.mappings import padded_length
from nemo_vlm.parallel.schedule import Shape
from nemo_vlm.planning.stages import Chunk


def bundle_shape(model: ModelConfig, chunk: Chunk, pack: Pack, groups: Groups) -> Shape:
    """Returns the shape of the tensor that `chunk` sends to the next stage."""
    seen, decoded = chunk.vision.stop, chunk.decoder.stop
    if not (len(pack.grids) or decoded):
        return 1, _flag_rows(len(pack.samples), 1), 1
    if seen < model.vision.depth:
        taps = sum(layer < seen for layer in model.taps)
        rows, width = pack.patches, model.vision.hidden_size
    else:
        taps = len(model.taps[decoded : model.decoder.depth]) if len(pack.grids) else 0
        rows = len(pack.label_rows if decoded == model.decoder.depth else pack.tokens)
        width = model.decoder.hidden_size
    own_rows = padded_length(rows, groups) // groups.rows.size()
    return 1 + taps, own_rows + _flag_rows(len(pack.samples), width), width


def bundle(tensors: list[Tensor], usable: Tensor, dtype: torch.dtype) -> Tensor:
    """Joins `[rows, width]` tensors and `[samples]` flags as `[tensors, rows + a few, width]`."""
    tensors = tensors or [usable.new_zeros(0, 1)]
    width = tensors[0].shape[1]
    flags = F.pad(usable, (0, _flag_rows(len(usable), width) * width - len(usable))).view(-1, width)
    rows = [block.to(dtype) for tensor in tensors for block in (tensor, flags)]
    return torch.cat(rows).view(len(tensors), -1, width)


def unbundle(joined: Tensor, samples: int) -> tuple[list[Tensor], Tensor]:
    rows = joined.shape[1] - _flag_rows(samples, joined.shape[2])
    usable = joined.detach()[0, rows:].flatten()[:samples]
    return list(joined[:, :rows].unbind()) if rows else [], usable


def _flag_rows(samples: int, width: int) -> int:
    return samples // width + 1
