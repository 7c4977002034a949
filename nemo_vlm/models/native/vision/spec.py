"""Describes how the vision encoder encodes a patch's position, which a family can replace."""

from typing import TYPE_CHECKING

from nemo_vlm.config.parts import VisionConfig

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray

    from nemo_vlm.data.batching.pack import Ints
    from nemo_vlm.nn.rotary import Rotation


class PositionSpec:
    """Describes a square table that is interpolated to each grid, and 2-D rotary positions."""

    def table_shape(self, vision: VisionConfig) -> tuple[int, ...]:
        """Returns the shape of the learned position table."""
        return vision.class_token + vision.position_table_size**2, vision.hidden_size

    def table_rows(
        self, vision: VisionConfig, grids: "Ints"
    ) -> tuple["Ints", "NDArray[np.float32]"]:
        """Returns the table rows that add up to each patch's embedding, and their weights.

        Both are `[patches, rows per patch]`, and index the table flattened to two dimensions.
        """
        from nemo_vlm.models.native.vision.interpolation import interpolation_rows

        side, mode = vision.position_table_size, vision.position_interpolation
        rows, weights = interpolation_rows(grids, side, mode)
        return rows + vision.class_token, weights

    def rotation(
        self, patch_coordinates: "Ints", head_size: int, base: float, device: "torch.device"
    ) -> "Rotation":
        """Returns the rotary tables for the patches' `[patches, 2]` rows and columns."""
        from nemo_vlm.nn.rotary import image_rotation

        return image_rotation(patch_coordinates, head_size, base, device)


def position_spec(vision: VisionConfig) -> PositionSpec:
    """Returns the spec of a vision encoder's positions."""
    return vision.family_option("axial_positions") or PositionSpec()
