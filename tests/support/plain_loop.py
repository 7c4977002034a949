"""Trains a tiny checkpoint in a plain transformers loop, one sample at a time, as a reference."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from nemo_vlm.checkpoint.pretrained.sources import read_json
from nemo_vlm.models.transformers.spec import position_limit, text_section
from tests.support.architectures import ARCHITECTURES
from tests.support.architectures.samples import random_image, random_video
from tests.support.commands import read_metrics, run_command

STEPS, LR = 3, 1e-3
SETTINGS = (
    *("model=auto", "logger=none", "data.shuffle=false", "data.num_workers=0"),
    *(f"optim.lr={LR}", "optim.warmup_steps=0", "optim.schedule=constant", "optim.weight_decay=0"),
    *("optim.betas=[0.9,0.999]", "optim.eps=1e-6", "optim.clip_grad=1", "data.pack_length=2048"),
    "data.max_bad_fraction=0",
)


@dataclass(frozen=True)
class Example:
    question: str
    answer: str
    images: tuple = ()
    video: np.ndarray | None = None


def examples(model_type, step):
    """Returns one step's samples, of every kind that the architecture takes."""
    architecture, shared = ARCHITECTURES[model_type], random_image((step, 0))
    samples = [
        Example("What color is the image?", "It is red and blue.", (shared,)),
        Example(f"Is it number {step}?", "No.", (shared,)),
        Example(
            "What is this?", f"A wide picture of {step} blocks.", (random_image((step, 1), 40, 72),)
        ),
    ]
    if architecture.max_images != 1:
        pair = random_image((step, 2)), random_image((step, 3), 64, 40)
        samples.append(Example("Which is taller?", "The second.", pair))
    if architecture.text_only and architecture.chat.turn:
        samples.append(Example(f"What is {step} and two?", f"It is {step + 2}."))
    if architecture.video:
        samples.append(Example("What moves?", "The blocks.", video=random_video(step)))
    return samples


def write_examples(folder, samples):
    """Writes the samples as JSONL with their media, and returns the file."""
    folder.mkdir(parents=True, exist_ok=True)

    def saved(picture):
        name = f"{hash(picture.tobytes()) % 10**12}.png"
        picture.save(folder / name)
        return name

    lines = []
    for sample in samples:
        parts = [{"type": "image", "image": saved(image)} for image in sample.images]
        if sample.video is not None:
            parts.append(
                {"type": "video", "video": [saved(Image.fromarray(f)) for f in sample.video]}
            )
        question = {"role": "user", "content": [*parts, {"type": "text", "text": sample.question}]}
        lines.append(
            json.dumps({"messages": [question, {"role": "assistant", "content": sample.answer}]})
        )
    (file := folder / "train.jsonl").write_text("\n".join(lines) + "\n")
    return file


def arguments(model_type, checkpoint, folder, *overrides, steps=STEPS):
    """Returns the command line that trains on `examples`. Later overrides replace earlier ones."""
    by_step = [examples(model_type, step) for step in range(steps)]
    data = write_examples(folder / "data", [sample for step in by_step for sample in step])
    limit = position_limit(text_section(read_json(Path(checkpoint, "config.json"))))
    overrides = (f"data.pack_length={limit}", *overrides) if limit and limit < 2048 else overrides
    words = [
        *(*SETTINGS, f"model.pretrained={checkpoint}", "model.backend=transformers"),
        *(f"data.train={data}", f"data.global_batch_size={len(by_step[0])}"),
        *(f"run_dir={folder / 'run'}", f"cache_dir={folder / 'cache'}", *overrides),
    ]
    return list({word.partition("=")[0]: word for word in words}.values())


def train(model_type, checkpoint, folder, *overrides, steps=STEPS):
    """Runs nemo-vlm-train, and returns its output and each step's loss and gradient norm."""
    result = run_command(
        "train", *arguments(model_type, checkpoint, folder, *overrides, steps=steps)
    )
    assert result.code == 0, result.err
    return " ".join((result.out + result.err).split()), curve(folder / "run")


def curve(run):
    rows = (row for row in read_metrics(run) if "train/loss" in row)
    return np.array([(row["train/loss"], row["train/grad_norm"]) for row in rows])


class PlainLoop:
    """Holds a checkpoint as transformers loads it."""

    def __init__(self, model_type, folder, **options):
        self.architecture = ARCHITECTURES[model_type]
        trust = options.get("trust_remote_code", False)
        self.processor = AutoProcessor.from_pretrained(folder, trust_remote_code=trust)
        self.model, self.loading = AutoModelForImageTextToText.from_pretrained(
            folder, output_loading_info=True, **options
        )

    def prompt(self, sample, answered=False, **options):
        """Returns the processor's output for the question, and with a chat template its answer."""
        processor, architecture = self.processor, self.architecture
        if sample.images:
            options["images"] = [list(sample.images)] if sample.images[1:] else list(sample.images)
        if sample.video is not None:
            metadata = {
                "total_num_frames": 4,
                "fps": 2.0,
                "duration": 2.0,
                "frames_indices": [0, 1, 2, 3],
            }
            options |= {
                "videos": [sample.video],
                "video_metadata": [metadata],
                "do_sample_frames": False,
            }
        if architecture.chat.turn is None:
            text = architecture.image.strip() * len(sample.images) + sample.question
        else:
            parts = [{"type": "image"}] * len(sample.images)
            parts += [{"type": "video"}] * (sample.video is not None)
            messages = [
                {"role": "user", "content": [*parts, {"type": "text", "text": sample.question}]},
                {"role": "assistant", "content": [{"type": "text", "text": sample.answer}]},
            ]
            text = processor.apply_chat_template(
                messages[: 1 + answered], add_generation_prompt=not answered
            )
            if answered and not self._special_tokens_in(text.rpartition(sample.answer)[2]):
                text = text.rstrip() + (*architecture.chat.stops, architecture.chat.eos)[0]
            if processor.tokenizer.bos_token and text.startswith(processor.tokenizer.bos_token):
                options["add_special_tokens"] = False
        return dict(processor(text=[text], return_tensors="pt", **options).to(self.model.dtype))

    def _special_tokens_in(self, text):
        return [token for token in self.processor.tokenizer.get_added_vocab() if token in text]

    def losses(self, sample):
        """Returns the cross-entropy of each token of the answer, up to the one that ends it."""
        tokenizer, inputs = self.processor.tokenizer, self.prompt(sample)
        start = inputs["input_ids"].shape[1]
        if self.model.config.is_encoder_decoder and self.architecture.chat.turn is None:
            targets = tokenizer(sample.answer, return_tensors="pt").input_ids
            if (eos := tokenizer.eos_token_id) not in targets:  # T5Gemma's starts with BOS instead
                targets = F.pad(targets[:, 1:], (0, 1), value=eos)
            logits = self.model(**inputs, labels=targets).logits
            return F.cross_entropy(logits[0].float(), targets[0], reduction="none")
        if self.architecture.chat.turn:
            inputs = self.prompt(sample, answered=True)
        elif "token_type_ids" in inputs:  # PaliGemma
            inputs = self.prompt(sample, suffix=[sample.answer])
            del inputs["labels"]
        else:
            end = tokenizer.eos_token or tokenizer.sep_token
            answer = tokenizer(sample.answer + end, add_special_tokens=False, return_tensors="pt")
            for name, values in inputs.items():
                if getattr(values, "shape", ())[:2] == (1, start):
                    more = values[:, -1:].repeat_interleave(answer.input_ids.shape[1], dim=1)
                    more = answer.input_ids if name == "input_ids" else more
                    inputs[name] = torch.cat([values, more], dim=1)
        ids = inputs["input_ids"][0]
        logits = self.model(**inputs, use_cache=False).logits[0, -len(ids) :]
        added = {id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        stop = next(row for row in range(start + 1, len(ids)) if ids[row].item() in added) + 1
        return F.cross_entropy(
            logits[start - 1 : stop - 1].float(), ids[start:stop], reduction="none"
        )

    def loss(self, samples):
        return torch.cat([self.losses(sample) for sample in samples]).mean()

    def train(self, model_type, steps=STEPS):
        """Takes AdamW steps, and returns each one's loss and gradient norm."""
        weights = [weight for weight in self.model.train().parameters() if weight.requires_grad]
        for module in self.model.modules():  # these would depend on what shares their batch
            if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
                module.eval()
        optimizer, rows = torch.optim.AdamW(weights, LR, eps=1e-6, weight_decay=0), []
        for step in range(steps):
            optimizer.zero_grad()
            (loss := self.loss(examples(model_type, step))).backward()
            rows.append((loss.item(), torch.nn.utils.clip_grad_norm_(weights, 1.0).item()))
            optimizer.step()
        self.model.eval()
        return np.array(rows)

    def answer(self, sample, tokens):
        """Returns the tokens of a greedy answer, and their probabilities."""
        inputs = self.prompt(sample)
        scores = self.model.generate(
            **inputs,
            max_new_tokens=tokens,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        ).logits
        best = torch.cat(scores).float().softmax(dim=-1).max(dim=-1)
        return best.indices.tolist(), best.values.tolist()
