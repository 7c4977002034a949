"""Stores a frozen linear weight in four or eight bits with bitsandbytes, for QLoRA.

Quantization blocks are defined on the unsharded weight, whichever shard a rank holds. Every
parallel layout therefore computes with the same values as one process, and as transformers.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_vlm.config.errors import require
from nemo_vlm.config.model import NF4_BLOCK, Quantization, nf4_blocks
from nemo_vlm.imports import hiding
from nemo_vlm.parallel.device import onednn
from nemo_vlm.parallel.sharding import Block, ShardedParameter

Read = Callable[[str, tuple[slice, ...]], Tensor]  # reads a region of the named unsharded weight
_VALUES_AT_ONCE = 2**22  # limits the memory that loading needs


@cache
def bitsandbytes() -> Any:
    """Returns `bitsandbytes.functional`."""
    require(
        find_spec("bitsandbytes"),
        "Quantized weights need bitsandbytes. Run: pip install bitsandbytes",
    )
    with hiding("kernels"):  # with it, importing bitsandbytes downloads an unused CPU kernel
        from bitsandbytes import functional
    return functional


class QuantizedWeight:
    """Holds a parameter's quantized values, row by row. The parameter keeps only its shape.

    int8 has one scale for each row of the unsharded weight. The 4-bit types have one for each block
    of the flattened weight, and each row stores all the blocks that it overlaps.
    """

    def __init__(self, weight: Tensor, kind: Quantization) -> None:
        self.kind, self.shape, self.dtype = kind, weight.shape, weight.dtype
        weight.data = weight.new_zeros(()).expand(weight.shape)

    def fill(self, sharded: ShardedParameter, read: Read) -> None:
        """Reads and quantizes this rank's shard, a band of rows at a time."""
        device, blocks = sharded.parameter.device, sharded.blocks
        rows, columns = math.prod(self.shape[:-1]), self.shape[-1]
        # Fused layers have the same input width, so the first block describes all of them. Columns
        # past the real ones are padding.
        width, first, self._real_columns = (
            (blocks[0].shape[-1], blocks[0].offset[-1], blocks[0].size[-1]) if blocks else (0, 0, 0)
        )
        if self.kind == "int8":
            self.codes = torch.zeros(rows, columns, dtype=torch.int8, device=device)
            self.scales = torch.zeros(rows, device=device)
        else:
            # A row's offset in its first 4-bit block. It varies by row if the width is not a
            # multiple of the block size.
            self._offset, self._is_ragged = first % NF4_BLOCK, bool(width % NF4_BLOCK)
            self._offsets = torch.zeros(rows, dtype=torch.uint8, device=device)
            touched = nf4_blocks(columns, width, first)
            self.codes = torch.zeros(
                rows, touched, NF4_BLOCK // 2, dtype=torch.uint8, device=device
            )
            self.scales = torch.zeros(rows, touched, device=device)
        for block in blocks:
            for region, source, target in _bands(block):
                band = read(block.name, region).to(device).flatten(0, -2)
                self._quantize(band, source, first, target)

    def _quantize(self, band: Tensor, rows: slice, first: int, target: slice) -> None:
        """Quantizes `band`, and stores its `rows`, from column `first` on, in rows `target`."""
        if self.kind == "int8":
            codes, scales, _ = bitsandbytes().int8_vectorwise_quant(band[rows].half().contiguous())
            self.codes[target, : self._real_columns] = codes[:, first : first + self._real_columns]
            self.scales[target] = scales
            return
        flat = F.pad(band.float().flatten(), (0, -band.numel() % NF4_BLOCK))
        codes, state = bitsandbytes().quantize_4bit(flat, blocksize=NF4_BLOCK, quant_type=self.kind)
        starts = torch.arange(rows.start, rows.stop, device=band.device) * band.shape[1] + first
        touched = starts[:, None] // NF4_BLOCK + torch.arange(self.scales.shape[1]).to(starts)
        touched.clamp_(max=len(state.absmax) - 1)
        self.codes[target] = codes.view(-1, NF4_BLOCK // 2)[touched]
        self.scales[target], self._offsets[target] = state.absmax[touched], starts % NF4_BLOCK

    def dequantize(self) -> Tensor:
        """Returns the parameter's values, in its shape and dtype."""
        library, (rows, *_), columns = bitsandbytes(), self.codes.shape, self.shape[-1]
        if self.kind == "int8":
            values = library.int8_vectorwise_dequant(self.codes, self.scales)
            return values.to(self.dtype).view(self.shape)
        state = library.QuantState(
            self.scales.view(-1),
            shape=(rows, self.scales.shape[1] * NF4_BLOCK),
            blocksize=NF4_BLOCK,
            quant_type=self.kind,
            dtype=self.dtype,
        )
        starting_at = library.dequantize_4bit(self.codes.view(-1, 1), state).unfold(1, columns, 1)
        if self._is_ragged:
            values = starting_at[torch.arange(rows, device=self.codes.device), self._offsets.long()]
        else:
            values = starting_at[:, self._offset].contiguous()
        values[:, self._real_columns :] = 0
        return values.view(self.shape)


def _bands(block: Block) -> Iterator[tuple[tuple[slice, ...], slice, slice]]:
    """Yields bands of whole rows that cover `block`, each starting on a 4-bit block boundary.

    Each item is the band's region of the unsharded weight, the band's rows that belong to `block`,
    and the rows of this rank's tensor where they go.
    """
    (length, *rest), first, last = block.shape, block.offset[0], block.offset[0] + block.size[0]
    unit = NF4_BLOCK // math.gcd(NF4_BLOCK, math.prod(rest))
    step, rows = unit * max(_VALUES_AT_ONCE // (unit * math.prod(rest)), 1), math.prod(rest[:-1])
    for start in range(first // unit * unit, last, step):
        region = slice(start, min(start + step, length)), *(slice(0, size) for size in rest)
        low, high = max(first, start), min(last, start + step)
        source, target = (
            slice((low + shift) * rows, (high + shift) * rows)
            for shift in (-start, block.start[0] - first)
        )
        yield region, source, target


def quantize(weight: Tensor, kind: Quantization | None) -> None:
    """Marks a new weight as quantized and frees its memory. `QuantizedWeight.fill` loads it."""
    if kind:
        vars(weight)["quantized"] = QuantizedWeight(weight, kind)


def unquantize(weight: Tensor) -> None:
    """Undoes `quantize`, before the weight is filled."""
    del vars(weight)["quantized"]
    weight.data = weight.data.contiguous()


def quantized(weight: Tensor) -> QuantizedWeight | None:
    """Returns a weight's quantized storage, or None if it is not quantized."""
    return getattr(weight, "quantized", None)


def dequantized_values(weight: Tensor) -> Tensor:
    """Returns a weight's values, dequantized if necessary."""
    return stored.dequantize() if (stored := quantized(weight)) else weight


class QuantizedLinear(torch.autograd.Function):
    """A linear layer on a quantized weight.

    The backward pass dequantizes the weight again, so that only one weight at a time is in memory
    at full precision.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return onednn.linear(rows, weight.dequantize(), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        needs_input = ctx.needs_input_grad[0]
        grad_input = onednn.linear(gradient, ctx.weight.dequantize().T) if needs_input else None
        return grad_input, None, None
