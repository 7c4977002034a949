"""TRL's DPO or GRPO trainer, which writes each step's time as train.py does.

python trl_loop.py <job.json> <run folder>
"""

import json
import sys
import time
from functools import cache, partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import peft
import torch
import transformers
import trl
import two_turns
from trl.chat_template_utils import qwen3_template


def by_tokens(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that tells answers apart, so that neither trainer can skip a group."""
    return [float(sum(ids) % 101) for ids in completion_ids]


class Clock(transformers.TrainerCallback):
    def __init__(self, run: Path) -> None:
        run.mkdir()
        self.file, self.began = run / "metrics.jsonl", time.perf_counter()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        row = {"perf/step_s": time.perf_counter() - self.began}
        with self.file.open("a") as file:
            print(json.dumps(row | {f"train/{name}": logs[name] for name in logs}), file=file)
        self.began = time.perf_counter()


class TwoTurnTrainer(trl.GRPOTrainer):
    """Takes the turns of two_turns.py, in TRL's own tool loop.

    That loop fails on SmolVLM's pixels in TRL 1.20. This gives them the shapes that it needs.
    """

    rounds = 0

    def _tokenize_prompts(self, prompts: list[Any]) -> Any:
        ids, images, fields = super()._tokenize_prompts(prompts)
        return ids, images, {name: torch.tensor(np.array(fields[name])) for name in fields}

    def _generate_single_turn(self, prompt_ids: list[list[int]], *others: Any, **named: Any) -> Any:
        turn, self.rounds = self.rounds % 2, self.rounds + 1
        encode, start = cache(self._tokenizer.encode), max(map(len, prompt_ids))

        def forcing(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            for rollout, row in enumerate(logits):
                tool, position = self.tools[0].__name__, ids.shape[1] - start
                two_turns.force(row, encode, tool, rollout, turn, position)
            return logits

        model = (
            self.model.get_base_model() if peft.PeftModel in type(self.model).mro() else self.model
        )
        model.generate = partial(type(model).generate, model, logits_processor=[forcing])
        named.pop("has_tool_images", None)  # it would add an input that SmolVLM does not take
        return super()._generate_single_turn(prompt_ids, *others, **named)


def group_images_by_rollout(processor_class: type) -> None:
    """TRL passes all prompts' and results' images as one list, where SmolVLM needs one for each."""
    call = processor_class.__call__

    def grouped(self: Any, images: list[Any], **options: Any) -> Any:
        if not isinstance(images[0], list):
            images = [images[start : start + 2] for start in range(0, len(images), 2)]
        return call(self, images, **options)

    processor_class.__call__ = grouped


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
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    if job["objective"] == "dpo":
        arguments = trl.DPOConfig(str(run), **settings)
        trl.DPOTrainer(load(), None if job["lora"] else load(), arguments, **common).train()
    else:
        arguments = trl.GRPOConfig(str(run), shuffle_dataset=False, **settings)
        trainer = trl.GRPOTrainer
        if job["tool"]:
            processor, trainer = common["processing_class"], TwoTurnTrainer
            processor.chat_template = job["template"]
            response = json.dumps(qwen3_template).replace(r"<\\|im_end\\|>", two_turns.END)
            processor.tokenizer.response_template = json.loads(response) | {
                "start_anchor": "Assistant:"
            }
            group_images_by_rollout(type(processor.image_processor))
            common["tools"] = [getattr(two_turns, job["tool"])]
        trainer(load(), by_tokens, arguments, **common).train()


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
