"""TRL's DPO or GRPO trainer, which writes each step's time as train.py does.

python trl_loop.py <job.json> <run folder>
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl


def by_tokens(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that tells answers apart, so that neither trainer can skip a group."""
    return [float(sum(ids) % 101) for ids in completion_ids]


class Clock(transformers.TrainerCallback):
    def __init__(self, run: Path) -> None:
        run.mkdir()
        self.file, self.began = run / "metrics.jsonl", time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        with self.file.open("a") as file:
            print(json.dumps({"perf/step_s": time.perf_counter() - self.began}), file=file)
        self.began = time.perf_counter()


def main(job: dict[str, Any], run: Path) -> None:
    def load() -> Any:
        return transformers.AutoModelForImageTextToText.from_pretrained(
            job["model"], dtype=torch.float32
        )

    records = list(map(json.loads, Path(job["records"]).read_text().splitlines()))
    data = datasets.Dataset.from_list(records)
    adapters = peft.LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model\..*_proj")
    common = {
        "train_dataset": data.cast_column("images", datasets.List(datasets.Image())),
        "processing_class": transformers.AutoProcessor.from_pretrained(
            job["model"], size={"longest_edge": 512}, padding_side="left"
        ),
        "callbacks": [Clock(run)],
        "peft_config": adapters if job["lora"] else None,
    }
    settings = job["settings"] | {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": job["batch"] * job["settings"].get("num_generations", 1),
        "max_steps": 100_000,
        "train_sampling_strategy": "sequential",
        "gradient_checkpointing": False,
        "use_cpu": not torch.cuda.is_available(),
        "bf16": torch.cuda.is_available(),
        "save_strategy": "no",
        "report_to": "none",
    }
    if job["objective"] == "dpo":
        arguments = trl.DPOConfig(str(run), **settings)
        trl.DPOTrainer(load(), None if job["lora"] else load(), arguments, **common).train()
    else:
        arguments = trl.GRPOConfig(str(run), shuffle_dataset=False, **settings)
        trl.GRPOTrainer(load(), by_tokens, arguments, **common).train()


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
