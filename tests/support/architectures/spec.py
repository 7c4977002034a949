"""What the tables say about one architecture."""

from dataclasses import dataclass, field, replace

from tests.support.architectures.chats import Chat

TEXT_WIDTH = 64
VISION_WIDTH = 32
PATCH = 8
SIDE = 32  # of an image or a tile, in pixels
WINDOW = 12  # of sliding attention, in tokens


@dataclass(frozen=True)
class Architecture:
    """How a tiny checkpoint differs from transformers' defaults, once those are shrunk.

    Attributes:
        chat: The form of a conversation, and the tokens that begin and end one.
        image: How a prompt places an image.
        video: How a prompt places a video. None if the model takes none.
        named: The tokens that are attributes of the tokenizer. They set the config's `<name>_id`.
        ids: The config's other token ids, as the token or tokens that each refers to.
        special: Other special tokens, as a list or separated by spaces.
        input_only: Special tokens past the end of the output vocabulary, separated by spaces.
        config: Overrides of the config. A dict under a sub-config's name overrides that, and
            a function is called on the tokenizer.
        text: Overrides of `text_config`.
        vision: Overrides of `vision_config`.
        pixels: Arguments of the image processor, and of the video processor.
        frames: Arguments of the video processor alone.
        tokenizer: Arguments of the tokenizer. They also override what a processor's class fixes.
        words: Tokens that are neither special nor merged. With them the tokenizer starts each text
            with a space, as SentencePiece does.
        processor: Arguments of the processor.
        classes: Class names by the processor's attribute, or "processor" for its own, where they
            are not the ones that transformers maps the model type to.
        processor_of: The model type whose classes are used, if not this one.
        max_images: The most images in a sample, if there is a limit.
        text_only: Whether the model takes a sample with no image.
        takes_prompt: Whether the model takes text beside the image.
        noise: Multiplies the noise in the weights, where the image would otherwise fade away.
        package: A package that the model needs, and that nemo-vlm does not install.
    """

    chat: Chat
    image: str = "<image>"
    video: str | None = None
    named: dict = field(default_factory=dict)
    ids: dict = field(default_factory=dict)
    special: str | list = ""
    input_only: str = ""
    config: dict = field(default_factory=dict)
    text: dict = field(default_factory=dict)
    vision: dict = field(default_factory=dict)
    pixels: dict = field(default_factory=dict)
    frames: dict = field(default_factory=dict)
    tokenizer: dict = field(default_factory=dict)
    words: tuple = ()
    processor: dict = field(default_factory=dict)
    classes: dict = field(default_factory=dict)
    processor_of: str | None = None
    max_images: int | None = None
    text_only: bool = True
    takes_prompt: bool = True
    noise: float = 1.0
    package: str | None = None

    def but(self, **changes):
        """Returns a copy with these changes. A dict is merged into the one that is there."""
        for name, value in changes.items():
            if isinstance(value, dict):
                changes[name] = getattr(self, name) | value
        return replace(self, **changes)


def token_id(token):
    """Returns an override that is the id of `token`, for a key that the config does not declare."""
    return lambda tokenizer: tokenizer.convert_tokens_to_ids(token)


def square(side=SIDE):
    return {"height": side, "width": side}


def area(least, most):
    """Returns a processor's `size` for images of between least² and most² pixels."""
    return {"shortest_edge": least**2, "longest_edge": most**2}


def mrope(*sections, **others):
    """Returns the overrides of a text config that divide its rotary frequencies among axes."""
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": list(sections)}
    return {"rope_parameters": rope | others}


def layers(*kinds):
    """Returns the overrides of a config for one layer of each of these kinds."""
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


SLIDING = layers("sliding_attention", "full_attention") | {"sliding_window": WINDOW}
