"""Draws pictures whose digits are too small to read without the zoom tool.

    python examples/tiny_digits.py tiny_digits

Each picture has two handwritten digits of 8 by 8 pixels, and a red square marks the one to read.
The model sees the picture so small that a digit is one pixel. docs/tools.md has the commands.
"""

import argparse
import base64
import io
import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from sklearn.datasets import load_digits

from nemo_vlm.tools.spec import ZOOM_SCHEMA

SIDE, QUESTION = 250, "<image>Which digit is marked?"
CORNERS = [(50, 50), (50, 175)]  # of the digits, in pixels
DIGITS = load_digits()


def embedded(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def draw(random, rows):
    """Returns a picture, the digit at each of `CORNERS`, and which of them is marked."""
    picture = Image.new("RGB", (SIDE, SIDE))
    chosen, marked = random.choice(rows, len(CORNERS)), random.integers(len(CORNERS))
    x, y = CORNERS[marked]
    ImageDraw.Draw(picture).rectangle((x - 30, y - 30, x + 37, y + 37), fill="red")
    for corner, row in zip(CORNERS, chosen, strict=True):
        picture.paste(Image.fromarray((DIGITS.images[row] * 255 / 16).astype(np.uint8)), corner)
    return picture, [f"It is {digit}" for digit in DIGITS.target[chosen]], marked


def question(random, rows):
    picture, digits, marked = draw(random, rows)
    return {"image": embedded(picture), "question": QUESTION, "answer": digits[marked]}


def guess(random, rows):
    """Answers without the tool, as most data does. The model can learn only to guess from it."""
    picture, digits, marked = draw(random, rows)
    answer = {"role": "assistant", "content": digits[marked]}
    messages = [{"role": "user", "content": QUESTION}, answer]
    return {"messages": messages, "images": [embedded(picture)], "tools": [ZOOM_SCHEMA]}


def demonstration(random, rows):
    """Zooms in on the marked digit, and reads it."""
    picture, digits, marked = draw(random, rows)
    x, y = CORNERS[marked]
    box = x, y, x + 8, y + 8
    call = {"name": "zoom", "arguments": {"box": [n * 1000 // SIDE for n in box]}}
    messages = [
        {"role": "user", "content": QUESTION},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": call}],
        },
        {"role": "tool", "content": "<image>"},
        {"role": "assistant", "content": digits[marked]},
    ]
    images = [embedded(picture), embedded(picture.crop(box))]
    return {"messages": messages, "images": images, "tools": [ZOOM_SCHEMA]}


def close_up(random, rows):
    """Asks for a digit that fills the picture, which teaches reading at little cost."""
    picture, digits, _ = draw(random, rows)
    x, y = CORNERS[0]
    messages = [{"role": "user", "content": "<image>"}, {"role": "assistant", "content": digits[0]}]
    return {"messages": messages, "images": [embedded(picture.crop((x, y, x + 8, y + 8)))]}


def lesson(random, rows):
    """Returns a supervised record. Guesses outnumber calls, so the model will usually guess."""
    return random.choice([close_up, guess, demonstration], p=[0.45, 0.35, 0.2])(random, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    random, fold = np.random.default_rng(options.seed), np.arange(len(DIGITS.target)) % 5
    # No handwritten digit is in more than one of training, validation and test.
    for name, make, count, has_digit in (
        ("demonstrations", lesson, 6000, fold < 3),
        ("train", question, 2000, fold < 3),
        ("val", question, 200, fold == 3),
        ("test", question, 400, fold == 4),
    ):
        with (options.folder / f"{name}.jsonl").open("w") as file:
            for _ in range(count):
                print(json.dumps(make(random, np.flatnonzero(has_digit))), file=file)


if __name__ == "__main__":
    main()
