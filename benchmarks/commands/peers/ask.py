"""Asks one question with transformers: `python ask.py MODEL IMAGE PROMPT NEW_TOKENS`."""

import sys

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

name, image, prompt, new_tokens = sys.argv[1:]
processor = AutoProcessor.from_pretrained(name)
model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
content = [{"type": "image", "path": image}, {"type": "text", "text": prompt}]
inputs = processor.apply_chat_template(
    [{"role": "user", "content": content}],
    add_generation_prompt=True,
    tokenize=True,
    return_dict=True,
    return_tensors="pt",
)
tokens = model.generate(**inputs, max_new_tokens=int(new_tokens), do_sample=False)
print(processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
