"""Defines the built-in augmentations, on Pillow.

None of them mirrors, crops or shifts hues, because that changes the right answer to a question
about text, sides, counts or colours.
"""

import io
import math
from dataclasses import dataclass

import numpy as np
import PIL.Image
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import ImageChops, ImageEnhance, ImageFilter
from PIL.Image import Image as Picture
from PIL.Image import Resampling, Transform

Boxes = NDArray[np.float64]  # [boxes, 4]: x1, y1, x2, y2 in pixels

_WARP_CHANCE, _EFFECT_CHANCE = 0.8, 0.5
_BLUR_SIDE = 1000  # blur grows in proportion with an image whose longer side is above this
_SHADOW_CELLS = 64  # a shadow is drawn on a grid of this side, and then enlarged


@dataclass(frozen=True, kw_only=True)
class Preset:
    """Imitates a camera or a scanner. Each effect applies at random, up to the strength here.

    Attributes:
        degrees: The rotation, either way.
        perspective: How far each corner moves, as a fraction of the image's sides.
        shadow: The fraction of the light that a shadow takes away.
        lighting: The relative change of brightness, and of contrast.
        blur: The standard deviation of a Gaussian blur, in pixels.
        noise: The standard deviation of sensor noise, in levels out of 255.
        jpeg_quality: The lowest quality of JPEG compression.
    """

    degrees: float
    perspective: float
    shadow: float
    lighting: float
    blur: float
    noise: float
    jpeg_quality: int

    def __call__(
        self, image: Picture, boxes: Boxes | None, rng: Generator
    ) -> tuple[Picture, Boxes | None]:
        """Returns the augmented image and its boxes. If `boxes` is None, nothing moves."""
        if rng.random() < _WARP_CHANCE and boxes is not None:
            image, boxes = self._warp(image, boxes, rng)
        for effect in self._shade, self._light, self._blur, self._add_noise, self._compress:
            if rng.random() < _EFFECT_CHANCE:
                image = effect(image, rng)
        return image, boxes

    def _warp(self, image: Picture, boxes: Boxes, rng: Generator) -> tuple[Picture, Boxes]:
        """Rotates and tilts the image, and shrinks it just enough to keep all of it in view."""
        size = np.array(image.size, np.float64)
        corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * size
        # A long strip is rotated less, or it would have to shrink until it cannot be read.
        squareness = min(1.5 * size.min() / size.max(), 1)
        angle = math.radians(rng.uniform(-self.degrees, self.degrees) * squareness)
        rotation = np.array(
            [[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]]
        )
        moved = (
            corners + rng.uniform(-self.perspective, self.perspective, (4, 2)) * size
        ) @ rotation
        moved -= moved.min(axis=0)
        moved *= (size / moved.max(axis=0)).min()
        moved += rng.random(2) * (size - moved.max(axis=0))

        to_source = _homography(moved, corners)
        image = image.transform(
            image.size,
            Transform.PERSPECTIVE,
            to_source.ravel()[:8].tolist(),
            Resampling.BICUBIC,
            fillcolor=_border_colour(image),
        )
        points = boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]  # [boxes, corners, 2]
        points = np.dstack([points, np.ones((len(boxes), 4))]) @ np.linalg.inv(to_source).T
        points = points[..., :2] / points[..., 2:]
        return image, np.hstack([points.min(axis=1), points.max(axis=1)])

    def _shade(self, image: Picture, rng: Generator) -> Picture:
        """Darkens the image on one side of a line, with an edge that may be sharp or soft."""
        y, x = np.mgrid[-1 : 1 : _SHADOW_CELLS * 1j, -1 : 1 : _SHADOW_CELLS * 1j]
        angle = rng.uniform(0, 2 * math.pi)
        distance = x * math.cos(angle) + y * math.sin(angle) - rng.uniform(-0.7, 0.7)
        covered = (distance / rng.uniform(0.05, 1) + 0.5).clip(0, 1)
        light = np.rint(255 * (1 - rng.uniform(0, self.shadow) * covered)).astype(np.uint8)
        mask = PIL.Image.fromarray(light).resize(image.size, Resampling.BILINEAR)
        return ImageChops.multiply(image, mask.convert("RGB"))

    def _light(self, image: Picture, rng: Generator) -> Picture:
        for enhancer in ImageEnhance.Contrast, ImageEnhance.Brightness:
            image = enhancer(image).enhance(1 + rng.uniform(-self.lighting, self.lighting))
        return image

    def _blur(self, image: Picture, rng: Generator) -> Picture:
        radius = rng.uniform(0, self.blur) * max(max(image.size) / _BLUR_SIDE, 1)
        return image.filter(ImageFilter.GaussianBlur(radius))

    def _add_noise(self, image: Picture, rng: Generator) -> Picture:
        noise = rng.standard_normal(image.size[::-1], np.float32) * rng.uniform(0, self.noise)
        grey = PIL.Image.fromarray((noise + 128.5).clip(0, 255).astype(np.uint8))
        return ImageChops.add(image, grey.convert("RGB"), offset=-128)

    def _compress(self, image: Picture, rng: Generator) -> Picture:
        if max(image.size) > 65_500:  # JPEG's limit
            return image
        file = io.BytesIO()
        image.save(file, "JPEG", quality=int(rng.integers(self.jpeg_quality, 96)))
        return PIL.Image.open(file).convert("RGB")


def _homography(sources: NDArray, targets: NDArray) -> NDArray:
    """Returns the 3 by 3 matrix that maps four points, `[4, 2]`, to four others."""
    equations = [
        row
        for (x, y), (u, v) in zip(sources, targets, strict=True)
        for row in ([x, y, 1, 0, 0, 0, -u * x, -u * y], [0, 0, 0, x, y, 1, -v * x, -v * y])
    ]
    return np.append(np.linalg.solve(equations, targets.ravel()), 1).reshape(3, 3)


def _border_colour(image: Picture) -> tuple[int, ...]:
    """Returns the median colour of the image's edges, such as that of the paper or the table."""
    small = np.asarray(image.resize((32, 32), Resampling.NEAREST))
    edges = np.concatenate([small[0], small[-1], small[:, 0], small[:, -1]])
    return tuple(np.median(edges, axis=0).astype(int).tolist())


PRESETS = {
    "document": Preset(
        degrees=10, perspective=0.03, shadow=0.6, lighting=0.25, blur=1.5, noise=10, jpeg_quality=30
    ),
    "photo": Preset(
        degrees=5, perspective=0.02, shadow=0.3, lighting=0.3, blur=1.0, noise=6, jpeg_quality=50
    ),
}
