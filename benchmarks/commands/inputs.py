"""Makes the commands' inputs: `python -m benchmarks.commands.inputs MODEL FOLDER`.

The pictures are random crops of scikit-learn's two sample photographs, and no two are alike.
"""

import json
import random
import shutil
import sys
from pathlib import Path

import PIL.Image
import torch
import transformers
from sklearn.datasets import load_sample_images

import nemo_vlm
from benchmarks.commands.cases import CHECKED, LOGGED_STEPS, LORA, RECORDS, SCALES
from nemo_vlm.checkpoint.hf.export import export

SCENES = ["A temple stands among trees, above a lake.", "An orange flower is in full bloom."]
QUESTIONS = ["What is in this picture?", "Describe the photograph.", "What do you see here?"]
PHOTOS = [PIL.Image.fromarray(pixels) for pixels in load_sample_images().images]


def write_records(folder: Path) -> None:
    draw, lines = random.Random(0), []
    (folder / "pictures").mkdir(exist_ok=True)
    for number in range(CHECKED * max(SCALES)):
        left, top = draw.randrange(160), draw.randrange(100)
        crop = (left, top, left + draw.randrange(300, 480), top + draw.randrange(220, 320))
        picture = PHOTOS[number % 2].crop(crop)
        picture.resize((2 * picture.width, 2 * picture.height)).save(
            file := folder / f"pictures/{number}.jpg"
        )
        question, answer = draw.choice(QUESTIONS), SCENES[number % 2]
        lines.append(json.dumps({"image": str(file), "question": question, "answer": answer}))
    for count in (size * scale for size in (RECORDS, CHECKED) for scale in SCALES):
        (folder / f"{count}.jsonl").write_text("\n".join(lines[:count]) + "\n")


def write_photo(file: Path, megapixels: float) -> None:
    width = round((1.5e6 * megapixels) ** 0.5)
    PHOTOS[0].resize((width, width * 2 // 3), PIL.Image.Resampling.BICUBIC).save(file, quality=92)


def write_large_model(source: str, folder: Path) -> None:
    """Writes the model with a decoder of 2.4 billion random weights, ten times SmolVLM-256M."""
    config = transformers.AutoConfig.from_pretrained(source)
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 37}
    config.text_config.update(sizes | {"num_attention_heads": 32, "num_key_value_heads": 8})
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    noise = (0.02 * torch.randn(max(each.numel() for each in model.parameters()))).bfloat16()
    for weight in model.to_empty(device="cpu").parameters():  # drawing them all takes minutes
        weight.data.copy_(noise[: weight.numel()].view_as(weight))
    model.save_pretrained(folder)
    transformers.AutoProcessor.from_pretrained(source).save_pretrained(folder)


def write_lora_run(model: str, data: Path, run: Path) -> None:
    """Trains one step, and leaves the run's checkpoint, and its adapter in peft's format."""
    settings = [f"model.pretrained={model}", f"data.train={data}", "data.max_samples=1"]
    settings += ["data.global_batch_size=1", "logger=none", "checkpoint.export=false"]
    nemo_vlm.train(*LORA, *settings, f"run_dir={run}", f"cache_dir={run.parent / 'cache'}")
    export(run / "checkpoints/step-1", Path(f"{run}-adapter"), merge=False)


def write_long_run(source: Path, run: Path, steps: int) -> None:
    """Copies a run's records, with its first step's metrics repeated with noise."""
    shutil.copytree(source, run, ignore=shutil.ignore_patterns("checkpoints"), dirs_exist_ok=True)
    first, draw = json.loads((run / "metrics.jsonl").read_text().splitlines()[0]), random.Random(0)
    with (run / "metrics.jsonl").open("w") as file:
        for step in range(1, steps + 1):
            row = {name: (value or 0) * draw.uniform(0.8, 1.2) for name, value in first.items()}
            print(json.dumps(row | {"step": step}), file=file)


def main(model: str, folder: Path) -> None:
    write_records(folder)
    write_large_model(model, folder / "large-model")
    for scale, base in zip(SCALES, (model, str(folder / "large-model")), strict=True):
        write_photo(folder / f"photo-{scale}.jpg", 1.2 * scale)
        write_lora_run(base, folder / f"{RECORDS}.jsonl", run := folder / f"lora-{scale}")
        write_long_run(run, folder / f"long-run-{scale}", LOGGED_STEPS * scale)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
