"""Encodes every record with datasets and transformers: `python check.py MODEL RECORDS`."""

import os
import sys

import datasets
from transformers import AutoProcessor

name, file = sys.argv[1:]
processor = AutoProcessor.from_pretrained(
    name, size={"longest_edge": 512}, do_image_splitting=False
)


def count_tokens(record: dict[str, str]) -> dict[str, int]:
    content = [
        {"type": "image", "path": record["image"]},
        {"type": "text", "text": record["question"]},
    ]
    messages = [
        {"role": "user", "content": content},
        {"role": "assistant", "content": [{"type": "text", "text": record["answer"]}]},
    ]
    return {"tokens": len(processor.apply_chat_template(messages, tokenize=True)[0])}


data = datasets.load_dataset("json", data_files=file, split="train")
print("Longest sample:", max(data.map(count_tokens, num_proc=os.cpu_count())["tokens"]))
