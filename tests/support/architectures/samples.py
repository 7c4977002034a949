"""Turns a question and its answer into a model's inputs, with transformers alone."""

import numpy as np
import torch
from PIL import Image
from transformers import BatchFeature

from tests.support.architectures import ARCHITECTURES

QUESTION = "What color is the image?"
ANSWER = "It is red and blue."


def random_image(seed, height=48, width=48):
    """Returns an image of colored blocks, which stay distinct when it is resized."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST)


def random_video(seed):
    """Returns four frames, of shape [4, 32, 32, 3]."""
    return np.stack([random_image((seed, frame), 32, 32) for frame in range(4)])


def prompt_inputs(model_type, processor, images=(), video=None, answer=None):
    """Returns the processor's output for the question, followed by `answer` if there is one."""
    architecture = ARCHITECTURES[model_type]
    media = {"images": [list(images)]} if images else {}
    if video is not None:
        metadata = {"total_num_frames": 4, "fps": 2.0, "duration": 2.0}
        media |= {
            "videos": [video],
            "video_metadata": [metadata | {"frames_indices": [0, 1, 2, 3]}],
        }
    if not architecture.takes_prompt:
        return _process(processor, images=list(images))
    if architecture.chat.turn is None:
        text = architecture.image * len(images) + QUESTION + (answer or "")
        if architecture.max_images == 1 and images:
            media["images"] = list(images)
        return _process(processor, text=[text], **media)
    parts = [{"type": "image"}] * len(images) + [{"type": "video"}] * (video is not None)
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}]
    if answer:
        messages.append({"role": "assistant", "content": [{"type": "text", "text": answer}]})
    text = processor.apply_chat_template(messages, add_generation_prompt=not answer)
    if architecture.chat.adds_bos and text.startswith(architecture.chat.bos):
        media["add_special_tokens"] = False
    return _process(processor, text=[text], **media)


def _process(processor, **arguments):
    # Llama 4's processor returns pixels in bfloat16, whatever the model's precision.
    return BatchFeature(processor(**arguments, return_tensors="pt")).to(torch.float32)


def training_inputs(model_type, processor, config, images=(), video=None):
    """Returns the inputs of a forward pass, with labels on the end of the answer."""
    if config.is_encoder_decoder:
        inputs = prompt_inputs(model_type, processor, images, video)
        labels = processor.tokenizer(ANSWER, return_tensors="pt").input_ids
        if model_type == "pp_formulanet":  # it derives its decoder's inputs from these, not labels
            inputs["input_ids"] = labels
        return {**inputs, "labels": labels}
    inputs = prompt_inputs(model_type, processor, images, video, ANSWER)
    labels = torch.full_like(inputs["input_ids"], -100)
    labels[:, -6:] = inputs["input_ids"][:, -6:]
    return {**inputs, "labels": labels}
