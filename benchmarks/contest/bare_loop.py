"""transformers' model in the plainest training loop. Its inputs are ready before the clock starts.

python bare_loop.py <job.json> <micro-batch size> <run folder> [--liger]
"""

import json
import signal
import sys
import time
from pathlib import Path
from typing import Any

import torch
from peer import load_peer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load_model(job: dict[str, Any], liger: bool) -> Any:
    # Frozen weights need no fp32 copy, and autocast would round them again in every pass.
    dtype = torch.bfloat16 if job["bf16"] and job["lora"] else torch.float32
    model = load_peer(job["model"], dtype, job["bf16"], liger)
    if job["freeze_vision"]:
        for name, parameter in model.get_encoder("image").named_parameters():
            parameter.requires_grad = "merger" in name
    if job["lora"]:
        import peft

        adapters = peft.LoraConfig(
            **job["lora"], target_modules=r".*(text|language)_model\..*_proj"
        )
        model = peft.get_peft_model(model, adapters)
    return model.train()


def main(job: dict[str, Any], micro_batch: int, run: Path, liger: bool) -> None:
    model, optim = load_model(job, liger), job["optim"]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": optim["weight_decay"]},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, optim["lr"], optim["betas"], optim["eps"], fused=True)
    run.mkdir()
    for step in range(job["steps"]):
        # A step at a time, or the later steps' pixels would count against its memory.
        batches = torch.load(Path(job["inputs"], f"{micro_batch}-{step}.pt"), map_location=DEVICE)
        labels = sum(int((inputs["labels"] != -100).sum()) for inputs in batches)
        began, total = time.perf_counter(), torch.zeros((), device=DEVICE)
        for inputs in batches:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=job["bf16"]):
                loss = model(**inputs, use_cache=False, num_items_in_batch=labels).loss
            loss.backward()
            total += loss.detach()
        norm = torch.nn.utils.clip_grad_norm_(trained, optim["clip_grad"])
        optimizer.step()
        optimizer.zero_grad()
        row = {"train/loss": total.item(), "train/grad_norm": norm.item()}  # waits for a GPU
        row["perf/step_s"] = time.perf_counter() - began
        row["attention"] = model.config._attn_implementation
        if DEVICE == "cuda":
            row["perf/peak_memory_gb"] = torch.cuda.max_memory_allocated() / 1e9
        with (run / "metrics.jsonl").open("a") as file:
            print(json.dumps(row), file=file)
        del batches, inputs
    signal.pause()  # until its peak memory has been read


if __name__ == "__main__":
    main(
        json.loads(Path(sys.argv[1]).read_text()),
        int(sys.argv[2]),
        Path(sys.argv[3]),
        "--liger" in sys.argv,
    )
