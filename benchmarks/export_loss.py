"""Does the tutorial's export, scored by transformers alone, have the loss that we give its run?

    python examples/draw_receipts.py images
    python benchmarks/export_loss.py runs/receipts images/held_out.csv OUT

It exports with `dtype=auto` and with `dtype=bfloat16`, and computes in float32 with both, so that
only the stored weights differ. It fails if the first is more than 1% from the run.
"""

import argparse
import csv
import json
import subprocess
import sys
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from nemo_vlm.config.files import read_config


def run(command: str, *overrides: str) -> None:
    code = f"from nemo_vlm.cli.{command} import main; main()"
    subprocess.run([sys.executable, "-c", code, *overrides], check=True)


@torch.no_grad()
def loss_in_transformers(export: Path, table: Path, prompt: str, fields: tuple[str, ...]) -> float:
    """The mean over every answer's tokens, with the one that ends its turn."""
    processor = AutoProcessor.from_pretrained(export)
    model = AutoModelForImageTextToText.from_pretrained(export, dtype=torch.float32)
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}
    asked = processor.apply_chat_template([question], add_generation_prompt=True)
    total = count = 0
    for row in csv.DictReader(table.read_text(encoding="utf-8").splitlines()):
        text = json.dumps({field: row[field] for field in fields}, ensure_ascii=False)
        answer = {"role": "assistant", "content": [{"type": "text", "text": text}]}
        whole = processor.apply_chat_template([question, answer]).rstrip()
        images = [Image.open(table.parent / row["image"]).convert("RGB")]
        inputs = processor(text=whole, images=images, return_tensors="pt")
        labels = inputs["input_ids"].clone()
        labels[:, : len(processor(text=asked, images=images)["input_ids"][0])] = -100
        tokens = int((labels != -100).sum())
        total += model(**inputs, labels=labels).loss.item() * tokens
        count += tokens
    return total / count


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("run", "table", "out"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    data, model = read_config(args.run / "config.yaml").data, f"model.pretrained={args.run}"
    assert data.prompt and data.columns.answer

    scores = args.out / "scores"
    run(
        "evaluate",
        model,
        f"data.val={args.table}",
        f"run_dir={scores}",
        "generation.max_new_tokens=1",
    )
    ours = json.loads((scores / "metrics.jsonl").read_text())["val/loss"]
    print(f"The run: {ours:.5f}", flush=True)
    gaps = {}
    for dtype in ("auto", "bfloat16"):
        run("export", model, f"out={args.out / dtype}", f"dtype={dtype}")
        theirs = loss_in_transformers(
            args.out / dtype, args.table, data.prompt, data.columns.answer
        )
        gaps[dtype] = theirs / ours - 1
        print(f"transformers, dtype={dtype}: {theirs:.5f} ({gaps[dtype]:+.3%})", flush=True)
    return int(abs(gaps["auto"]) > 0.01)


if __name__ == "__main__":
    sys.exit(main())
