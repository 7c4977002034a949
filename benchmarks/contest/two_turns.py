"""The tools of the two-turn workloads, and the turns that both trainers are made to take.

SmolVLM was never trained to call tools. So each trainer decodes as usual, but its first turn is
forced to be a call, which differs for each rollout. The second is sampled, for up to 16 tokens.
"""

from collections.abc import Callable, Sequence

import numpy as np
import PIL.Image
import torch

ANSWER_TOKENS = 16
END = "<end_of_utterance>"


def read(region: int) -> str:
    """Reads the text in a region of the image.

    Args:
        region: The region's number.
    """
    return f"Region {region} says: PORTABLE AP UPRIGHT, LEFT."


def show(region: int) -> list:
    """Shows a region of the image.

    Args:
        region: The region's number.
    """
    pixels = np.random.default_rng().integers(0, 256, (256, 256, 3), dtype=np.uint8)
    return [{"type": "image", "image": PIL.Image.fromarray(pixels)}]


def force(
    logits: torch.Tensor,
    encode: Callable[[str], Sequence[int]],
    tool: str,
    rollout: int,
    turn: int,
    position: int,
) -> None:
    """Changes one rollout's `[vocabulary]` logits, if its next token is fixed."""
    call = f' <tool_call>\n{{"name": "{tool}", "arguments": {{"region": {rollout}}}}}\n</tool_call>'
    if not turn:
        tokens = encode(call + END)
        logits[tokens[min(position, len(tokens) - 1)]] = 1e4
    elif position == ANSWER_TOKENS - 1:
        logits[encode(END)[0]] = 1e4
