"""Answers and scores a file with transformers: `python answer.py MODEL RECORDS NEW_TOKENS`."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

BATCH_SIZE = 16

name, file, new_tokens = sys.argv[1:]
processor = AutoProcessor.from_pretrained(
    name, size={"longest_edge": 512}, do_image_splitting=False, padding_side="left"
)
model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
records = [json.loads(line) for line in Path(file).read_text().splitlines()]
answers = []
for start in range(0, len(records), BATCH_SIZE):
    contents = [
        [{"type": "image", "path": record["image"]}, {"type": "text", "text": record["question"]}]
        for record in records[start : start + BATCH_SIZE]
    ]
    inputs = processor.apply_chat_template(
        [[{"role": "user", "content": content}] for content in contents],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"padding": True},
    )
    tokens = model.generate(**inputs, max_new_tokens=int(new_tokens), do_sample=False)
    new = tokens[:, inputs["input_ids"].shape[1] :]
    answers += processor.batch_decode(new, skip_special_tokens=True)
Path("answers.json").write_text(json.dumps(answers))
right = [each.strip() == record["answer"] for each, record in zip(answers, records, strict=True)]
print("Exact match:", sum(right) / len(right))
