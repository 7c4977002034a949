"""ms-swift's own fine-tuning, with every setting that differs from ours brought in line.

python swift_loop.py <job.json> <micro-batch size> <run folder>, in ms-swift's environment
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback
from transformers.utils import is_flash_attn_2_available

HAS_GPU = torch.cuda.is_available()
ATTENTION = "flash_attn" if HAS_GPU and is_flash_attn_2_available() else "sdpa"


class Metrics(TrainerCallback):
    def __init__(self, file: Path) -> None:
        self.file = file

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.perf_counter()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" not in logs:
            return
        row = {"train/loss": logs["loss"], "train/grad_norm": logs["grad_norm"]}
        row["perf/step_s"] = time.perf_counter() - self.began
        row["attention"] = ATTENTION
        if HAS_GPU:
            row["perf/peak_memory_gb"] = torch.cuda.max_memory_allocated() / 1e9
        with self.file.open("a") as file:
            print(json.dumps(row), file=file)
        self.began = time.perf_counter()


def main(job: dict[str, Any], micro_batch: int, run: Path) -> None:
    factor = 32 if job["family"] == "qwen3_vl" else 28
    os.environ["MAX_PIXELS"] = str(job["max_pixels"])
    os.environ["IMAGE_MAX_TOKEN_NUM"] = str(job["max_pixels"] // factor**2)
    from swift import SftArguments
    from swift.pipelines import SwiftSft

    class Timed(SwiftSft):
        def train(self, trainer: Any) -> Any:
            # It would also train on the newline after each answer, and so report another loss.
            self.template.template_meta.suffix = ["<|im_end|>"]
            # It assumes the published vocabulary, and would give each image a single token.
            self.template.image_token_id = trainer.model.config.image_token_id
            trainer.add_callback(Metrics(run / "metrics.jsonl"))
            return super().train(trainer)

    optim = job["optim"]
    arguments = SftArguments(
        model=job["model"],
        model_type=job["family"],
        template=job["family"],
        check_model=False,
        use_hf=True,
        dataset=[job["records"]],
        dataset_shuffle=False,
        train_dataloader_shuffle=False,
        dataloader_num_workers=job["workers"],
        strict=True,
        tuner_type="full",
        freeze_vit=job["freeze_vision"],
        freeze_aligner=False,
        gradient_checkpointing=False,
        vit_gradient_checkpointing=False,
        use_cpu=not HAS_GPU,
        torch_dtype="float32",
        bf16=job["bf16"],
        fp16=False,
        attn_impl=ATTENTION,
        padding_free=ATTENTION == "flash_attn",
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=job["batch_size"] // micro_batch,
        optim="adamw_torch_fused",
        learning_rate=optim["lr"],
        lr_scheduler_type="constant",
        adam_beta1=optim["betas"][0],
        adam_beta2=optim["betas"][1],
        adam_epsilon=optim["eps"],
        weight_decay=optim["weight_decay"],
        max_grad_norm=optim["clip_grad"],
        logging_steps=1,
        save_strategy="no",
        report_to=["none"],
        output_dir=str(run),
        add_version=False,
    )
    Timed(arguments).main()


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()), int(sys.argv[2]), Path(sys.argv[3]))
