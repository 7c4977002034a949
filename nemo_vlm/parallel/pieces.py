"""How a rank's tensors relate to the model's whole weights.

Initial values, loading, checkpoints and gradient checks all go through pieces, so none of them
knows how a layout fuses, pads or divides a weight.
"""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Piece:
    """A block of one whole weight, named as in `planning.shapes`."""

    name: str
    shape: tuple[int, ...]  # of the whole weight
    offset: tuple[int, ...]  # of the block within it
    data: Tensor  # a view of the rank's own tensor, so loading is `data.copy_`
    replica: int = 0  # ranks that hold the same block differ in this; 0 is the one that saves it

    @property
    def region(self) -> tuple[slice, ...]:
        """Where `data` lies in the whole weight."""
        sizes = zip(self.offset, self.data.shape, strict=True)
        return tuple(slice(start, start + size) for start, size in sizes)
