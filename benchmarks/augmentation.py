"""Measures what data.augment=document gains on receipts that were photographed badly.

    python examples/draw_receipts.py receipts --held-out=80
    python benchmarks/augmentation.py receipts OUT trainer.precision=bf16-mixed

It trains SmolVLM-256M twice on the clean receipts, without and with augmentation. It scores both
on the held-out receipts as they are, and after they are rotated, blurred and shadowed by the code
here, which shares nothing with the preset. It also reports the error rate of the most confident
fields. Further `key=value` arguments go to training and evaluation. Started again, it skips what
is done.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
from finetune import TASKS, evaluate, read, run
from PIL import Image
from scipy import ndimage


def photograph(receipt: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Rotates a receipt by 4 to 12 degrees, blurs it by 1.2 to 2 pixels, and adds two shadows."""
    pixels = np.asarray(receipt, np.float64)
    degrees = rng.choice([-1, 1]) * rng.uniform(4, 12)
    pixels = ndimage.rotate(pixels, degrees, order=1, mode="constant", cval=rng.uniform(70, 170))
    height, width, _ = pixels.shape
    y, x = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    for _ in range(2):  # ellipses, as of a hand and a phone
        (across, down), (a, b) = rng.random(2), rng.uniform(0.15, 0.5, 2)
        inside = ((x - across) / a) ** 2 + ((y - down) / b) ** 2 < 1
        edge = ndimage.gaussian_filter(inside.astype(float), rng.uniform(3, 15))
        pixels *= 1 - rng.uniform(0.3, 0.55) * edge[..., None]
    sigma = rng.uniform(1.2, 2)
    pixels = ndimage.gaussian_filter(pixels, (sigma, sigma, 0))
    return Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))


def write_photographs(held_out: Path, folder: Path) -> Path:
    """Writes a distorted copy of each held-out receipt, and returns their CSV file."""
    rng, copy = np.random.default_rng(0), folder / held_out.name
    with held_out.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            (folder / row["image"]).parent.mkdir(parents=True, exist_ok=True)
            receipt = Image.open(held_out.parent / row["image"])
            photograph(receipt, rng).save(folder / row["image"], quality=90)
    copy.write_bytes(held_out.read_bytes())
    return copy


def shares_right(scores: Path) -> np.ndarray:
    """Returns the share of each receipt's three fields that an evaluation got right."""
    rows = read(scores / "predictions.jsonl")
    return np.array([sum(row.get("field_right", {}).values()) / 3 for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()
    task, data, out = TASKS["receipts"], args.data.absolute(), args.out.absolute()
    held_out = {
        "distorted": write_photographs(data / task.val, out / "photographs"),
        "clean": data / task.val,
    }
    recipe = ["experiment=smolvlm_lora", "logger=none", f"trainer.max_epochs={task.epochs}"]
    recipe += [*task.settings, f"data.train={data / task.train}", *args.overrides]
    scoring = [f"generation.json_schema={data / 'schema.json'}", *args.overrides]

    lines = ["| Receipts | Run | Field F1 | Wrong fields | In the most confident half |"]
    lines.append("|---|---|--:|--:|--:|")
    for name, settings in ("plain", []), ("augmented", ["data.augment=document"]):
        if not (out / name / "hf").exists():
            run("train", *recipe, *settings, f"run_dir={out / name}")
        for kind, val in held_out.items():
            row = evaluate(out / name, val, out / f"{name}-{kind}", *scoring)
            errors = [1 - row[f"confidence/fields/accuracy_at_{kept}"] for kept in (100, 50)]
            cells = f"{row[task.metric]:.3f} | {errors[0]:.1%} | {errors[1]:.1%}"
            lines.append(f"| {kind} | {name} | {cells} |")
    print("", *lines, "", sep="\n")
    for kind in held_out:
        gains = shares_right(out / f"augmented-{kind}") - shares_right(out / f"plain-{kind}")
        margin = 1.96 * gains.std(ddof=1) / len(gains) ** 0.5
        print(f"Gain on {kind} receipts, with its 95% interval: {gains.mean():+.3f} ± {margin:.3f}")


if __name__ == "__main__":
    main()
