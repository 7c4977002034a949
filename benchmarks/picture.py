"""Draws the README's picture: one receipt, with a model's answer before and after fine-tuning.

    python benchmarks/picture.py SCORES docs/receipts.png [--record N]

SCORES is the `run_dir` of `nemo-vlm-evaluate` with a `baseline=`. The picture shows the answers to
one record, and the scores over all records.
"""

import argparse
import json
import textwrap
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from nemo_vlm.config.run import DataLimits
from nemo_vlm.data.media.decode import read_image
from nemo_vlm.data.media.headers import read_pages
from nemo_vlm.data.media.pages import split_fragment

LIMITS = DataLimits(image_megapixels=250, record_mb=256, nesting=64)
WIDTH, HEIGHT, MARGIN = 1200, 560, 24
TEXT_LEFT = HEIGHT + 8  # the image is a square on the left
LINE_HEIGHT, LINE_CHARACTERS, MAX_LINES = 28, 56, 5
BLACK, GREY, BLUE, PANEL = "#222222", "#5b6470", "#1764c0", "#f1f3f5"


def read_rows(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def draw_answer(pen: ImageDraw.ImageDraw, top: int, title: str, answer: str, colour: str) -> int:
    """Draws a title above a shortened answer, and returns the y coordinate below them."""
    pen.text((TEXT_LEFT, top), title, colour, ImageFont.load_default(23))
    lines = textwrap.wrap(" ".join(answer.split()), LINE_CHARACTERS, max_lines=MAX_LINES)
    top += 36
    bottom = top + LINE_HEIGHT * len(lines) + 20
    pen.rounded_rectangle((TEXT_LEFT, top, WIDTH - MARGIN, bottom), 8, PANEL)
    for number, line in enumerate(lines):
        corner = (TEXT_LEFT + 14, top + 11 + number * LINE_HEIGHT)
        pen.text(corner, line, BLACK, ImageFont.load_default(21))
    return bottom + MARGIN


def draw(record: dict[str, Any], metrics: dict[str, float]) -> Image.Image:
    """Returns the picture for one row of predictions.jsonl and the row of metrics.jsonl."""
    picture = Image.new("RGB", (WIDTH, HEIGHT), "white")
    side = HEIGHT - 2 * MARGIN
    file, pages = split_fragment(record["images"][0])
    receipt, *_ = read_pages(Path(file), LIMITS, pages)
    picture.paste(read_image(receipt).resize((side, side)), (MARGIN, MARGIN))

    pen = ImageDraw.Draw(picture)
    top = draw_answer(pen, MARGIN, "Before fine-tuning", record["baseline_prediction"], GREY)
    top = draw_answer(pen, top, "After fine-tuning", record["prediction"], BLUE)

    title = f"Field F1 on {metrics['val/samples']:.0f} held-out receipts"
    pen.text((TEXT_LEFT, top), title, BLACK, ImageFont.load_default(23))
    bars = [("Before", "baseline/field_f1", GREY), ("After", "val/field_f1", BLUE)]
    for number, (label, key, colour) in enumerate(bars):
        middle, left = top + 58 + 40 * number, TEXT_LEFT + 84
        right = left + round(450 * metrics[key])
        font = ImageFont.load_default(21)
        pen.text((TEXT_LEFT, middle), label, colour, font, "lm")
        pen.rectangle((left, middle - 13, right + 1, middle + 13), colour)
        pen.text((right + 12, middle), f"{metrics[key]:.2f}", BLACK, font, "lm")
    return picture


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scores", type=Path, help="the run_dir of the evaluation")
    parser.add_argument("out", type=Path, help="the PNG file to write")
    parser.add_argument("--record", type=int, default=0, help="the record to show, from 0")
    args = parser.parse_args()
    record = read_rows(args.scores / "predictions.jsonl")[args.record]
    (metrics,) = read_rows(args.scores / "metrics.jsonl")
    # A palette keeps the file small.
    draw(record, metrics).quantize(128).save(args.out, optimize=True)
