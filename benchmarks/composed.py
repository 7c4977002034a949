"""Do DINOv2, a Perceiver and SmolLM2 learn to see, and does their export answer as we do?

    python -m venv plain && plain/bin/pip install torch transformers pillow
    python benchmarks/composed.py OUT --python plain/bin/python

It draws coloured shapes, trains only the Perceiver to name them, and answers held-out images, both
as they are and shuffled among the records. Then `--python`, which must not have nemo-vlm or
megatron-core, answers from the export. It fails unless all answers agree, and the right
images score at least three times as high as the shuffled ones.
"""

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = {
    "red": (210, 40, 40),
    "green": (40, 160, 60),
    "blue": (40, 70, 210),
    "yellow": (235, 210, 40),
}
CORNERS = {"triangle": 3, "square": 4, "circle": 60}
PROMPT, SIDE, NUM_TRAIN, NUM_HELD_OUT = "What is it?", 128, 240, 100
TRAINING = (
    *("model=composed", "model.vision.pretrained=facebook/dinov2-small"),
    "model.decoder.pretrained=HuggingFaceTB/SmolLM2-135M-Instruct",
    *("model.connector.hidden_size=128", "model.connector.hidden_steps=4"),
    *("model.connector.num_layers=1", "model.connector.init_method_std=0.05"),
    *("model.freeze=[vision,decoder]", "data.system=Look.", "data.global_batch_size=12"),
    *("trainer.max_steps=120", "optim.lr=2e-3", "optim.warmup_steps=5"),
    *("data.num_workers=0", "logger=none"),
)
ANSWER_IN_TRANSFORMERS = """
import importlib.util, json, sys
from transformers import AutoModelForImageTextToText, AutoProcessor

assert not any(map(importlib.util.find_spec, ("nemo_vlm", "megatron"))), "This is no plain Python."
export, prompt, *images = sys.argv[1:]
model = AutoModelForImageTextToText.from_pretrained(export, trust_remote_code=True)
processor = AutoProcessor.from_pretrained(export, trust_remote_code=True)
answers = []
for first in range(0, len(images), 20):
    pictures = [{"type": "image", "path": path} for path in images[first : first + 20]]
    question = {"type": "text", "text": prompt}
    chats = [[{"role": "user", "content": [picture, question]}] for picture in pictures]
    inputs = processor.apply_chat_template(
        chats, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    ids = model.generate(**inputs, max_new_tokens=4)[:, inputs["input_ids"].shape[1] :]
    answers += [text.strip() for text in processor.batch_decode(ids, skip_special_tokens=True)]
print(json.dumps(answers))
"""


def run(command: str, *overrides: str) -> None:
    code = f"from nemo_vlm.cli.{command} import main; main()"
    subprocess.run([sys.executable, "-c", code, *overrides], check=True)


def draw(file: Path, rng: random.Random) -> dict[str, str]:
    """Draws a shape of random place, size, angle and shade, and returns its record."""
    colour, shape = rng.choice(list(COLOURS)), rng.choice(list(CORNERS))
    image = Image.new("RGB", (SIDE, SIDE), (rng.randint(170, 255),) * 3)
    circle = rng.uniform(48, 80), rng.uniform(48, 80), rng.uniform(22, 38)
    fill = tuple(value + rng.randint(-20, 20) for value in COLOURS[colour])
    ImageDraw.Draw(image).regular_polygon(circle, CORNERS[shape], rng.uniform(0, 360), fill)
    image.save(file)
    return {"image": str(file), "question": PROMPT, "answer": f"{colour} {shape}"}


def write_records(records: list[dict[str, str]], file: Path) -> Path:
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def accuracy(answers: list[str], expected: list[str]) -> float:
    return sum(a == b for a, b in zip(answers, expected, strict=True)) / len(expected)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--python", required=True, help="an interpreter with only transformers")
    arguments, rng = parser.parse_args(), random.Random(0)
    (out := arguments.out.resolve()).mkdir(parents=True, exist_ok=True)
    records = [draw(out / f"{number}.png", rng) for number in range(NUM_TRAIN + NUM_HELD_OUT)]
    train, held_out = write_records(records[:NUM_TRAIN], out / "train.jsonl"), records[NUM_TRAIN:]
    images = [record["image"] for record in held_out]
    shuffled = [
        record | {"image": image}
        for record, image in zip(held_out, rng.sample(images, len(images)), strict=True)
    ]
    run("train", *TRAINING, f"data.train={train}", f"run_dir={out}/run", f"cache_dir={out}/cache")

    questions = write_records(held_out + shuffled, out / "questions.jsonl")
    files = f"data.val={questions}", f"out={out}/answers.jsonl", f"cache_dir={out}/cache"
    run("generate", f"model.pretrained={out}/run", *files, "generation.max_new_tokens=4")
    lines = (out / "answers.jsonl").read_text().splitlines()
    ours = [json.loads(line)["messages"][-1]["content"] for line in lines]
    plain = [arguments.python, "-I", "-c", ANSWER_IN_TRANSFORMERS, f"{out}/run/hf", PROMPT, *images]
    theirs = json.loads(subprocess.run(plain, check=True, stdout=subprocess.PIPE).stdout)

    truth = [record["answer"] for record in held_out]
    scores = {
        "held out": accuracy(ours[:NUM_HELD_OUT], truth),
        "shuffled images": accuracy(ours[NUM_HELD_OUT:], truth),
        "transformers' answers equal to ours": accuracy(theirs, ours[:NUM_HELD_OUT]),
    }
    for name, score in scores.items():
        print(f"{name}: {score:.0%}")
    learned, by_chance, agreement = scores.values()
    return int(not (learned > 3 * by_chance and agreement == 1))


if __name__ == "__main__":
    sys.exit(main())
