"""Trains LoRA for an epoch with TRL: `python train.py MODEL RECORDS merge|adapter`."""

import sys

import datasets
import peft
import torch
import transformers
import trl

name, file, result = sys.argv[1:]
data = datasets.load_dataset("json", data_files=file, split="train")
data = data.map(
    lambda record: {
        "prompt": [{"role": "user", "content": record["question"]}],
        "completion": [{"role": "assistant", "content": record["answer"]}],
    },
    remove_columns=["question", "answer"],
)
processor = transformers.AutoProcessor.from_pretrained(
    name, size={"longest_edge": 512}, do_image_splitting=False
)
trainer = trl.SFTTrainer(
    transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32),
    trl.SFTConfig(
        "run",
        per_device_train_batch_size=4,
        num_train_epochs=1,
        learning_rate=3e-4,
        max_length=None,
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
        report_to="none",
    ),
    train_dataset=data.cast_column("image", datasets.Image()),
    processing_class=processor,
    peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model\..*_proj"),
)
trainer.train()  # it ends by saving a checkpoint
if result == "merge":
    trainer.model.merge_and_unload().save_pretrained("model")
    processor.save_pretrained("model")
