"""The processor of a composed vision-language model, exported by nemo-vlm.

This file ships with the model, and needs only transformers.
"""

from typing import Any

from transformers import BatchFeature, ProcessorMixin


class ComposedProcessor(ProcessorMixin):
    """Prepares text and images, and repeats each image's placeholder once for each of its tokens.

    Args:
        image_processor: The vision encoder's image processor.
        tokenizer: The language model's tokenizer.
        chat_template: The Jinja source of the chat template.
        image_token: The placeholder of an image in the text.
        token_side: The side in pixels of the square that becomes one token.
        num_latents: The number of tokens of every image, if the connector is a Perceiver.
    """

    def __init__(
        self,
        image_processor: Any = None,
        tokenizer: Any = None,
        chat_template: str | None = None,
        image_token: str = "<image>",
        token_side: int = 1,
        num_latents: int | None = None,
    ) -> None:
        self.image_token, self.token_side, self.num_latents = image_token, token_side, num_latents
        self.image_token_id = tokenizer.convert_tokens_to_ids(image_token)
        super().__init__(image_processor, tokenizer, chat_template=chat_template)

    def __call__(self, images: Any = None, text: Any = None, **kwargs: Any) -> BatchFeature:  # type: ignore[override]
        """Returns the model's inputs. `image_sizes` has each resized image's height and width."""
        if kwargs.get("videos") is not None:
            raise ValueError("This processor takes no video. Pass its frames as images.")
        inputs = super().__call__(images=images, text=text, **kwargs)
        if "pixel_values" in inputs:
            inputs["image_sizes"] = self._image_sizes(inputs)
        for name in ("spatial_shapes", "pixel_attention_mask", "image_grid_thw"):
            inputs.pop(name, None)
        tensor_type = kwargs.get("return_tensors") or kwargs.get("text_kwargs", {}).get(
            "return_tensors"
        )
        return inputs.convert_to_tensors(tensor_type, self.skip_tensor_conversion)

    def replace_image_token(self, image_inputs: Any, image_idx: int, **kwargs: Any) -> str:
        """Returns the text that stands for one image."""
        height, width = self._image_sizes(image_inputs)[image_idx]
        squares = (height // self.token_side) * (width // self.token_side)
        return self.image_token * (self.num_latents or squares)

    @property
    def model_input_names(self) -> list[str]:
        return [*self.tokenizer.model_input_names, "pixel_values", "image_sizes"]

    def _image_sizes(self, inputs: Any) -> list[list[int]]:
        """Returns the height and width in pixels of each image that the image processor made."""
        grids = inputs.get("spatial_shapes", inputs.get("image_grid_thw"))
        if grids is None:
            return [list(pixels.shape[-2:]) for pixels in inputs["pixel_values"]]
        patch = self.image_processor.patch_size
        return [[int(side) * patch for side in grid[-2:]] for grid in grids]
