"""Tools and an environment, models whose templates write calls, and a way to script turns."""

import asyncio
import json
import random
import sqlite3
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import PIL.Image
import transformers

from nemo_vlm.generation import loop
from tests.support.chat_templates import GEMMA_TOKENS
from tests.support.objectives import write_jsonl
from tests.support.published import GEMMA_KINDS, tiny_checkpoint

# Copies of the models' own templates. The environment with torchvision has no TRL.
PUBLISHED = (_TRL := find_spec("trl")) and Path(_TRL.origin).parent / "chat_templates"
_TEMPLATES = {"qwen3_vl": "qwen3_vl", "qwen3_5": "qwen3_5_think", "gemma4": "gemma4_v10"}


def look(side: int) -> list:
    """Shows a picture.

    Args:
        side: Its width.
    """
    pixels = np.random.default_rng(side).integers(0, 256, (64, side, 3), dtype=np.uint8)
    return [{"type": "image", "image": PIL.Image.fromarray(pixels)}, {"type": "text", "text": "ok"}]


async def divide(a: int, b: int) -> float:
    """Divides.

    Args:
        a: This.
        b: By this.
    """
    await asyncio.sleep(0)
    return a / b


class Tally:
    """An environment whose observations differ within a group. SQLite ties it to one thread."""

    def __init__(self):
        self.database = sqlite3.connect(":memory:")

    def reset(self, number, **_):
        self.total = self.start = number
        return f" Start at {number}." + " Go!" * self._exclamations()

    def _exclamations(self):
        return 0

    def add(self, amount: int) -> int:
        """Adds.

        Args:
            amount: How much.
        """
        (self.total,) = self.database.execute("select ? + ?", (self.total, amount)).fetchone()
        return self.total

    def get_reward(self):
        return self.database.execute("select ? % 5", (self.total,)).fetchone()[0]


class RandomTally(Tally):
    def _exclamations(self):
        return random.randrange(3)


def tool_checkpoint(family, folder):
    """Writes a tiny model with its family's published template, if that one can write tools."""
    tiny_checkpoint(family, folder)
    if name := next((_TEMPLATES[kind] for kind in _TEMPLATES if family.startswith(kind)), None):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        if family in GEMMA_KINDS:
            tokenizer.add_tokens([*GEMMA_TOKENS, '<|"|>', "<|tool>", "<tool|>"], True)
        tokenizer.chat_template = (PUBLISHED / f"{name}.jinja").read_text()
        tokenizer.save_pretrained(folder)
    return folder


def write_prompts(folder, count):
    """Writes prompts in TRL's format, each with an image and a `number`, and returns the file."""
    records = []
    for number in range(count):
        look(70 + number)[0]["image"].save(file := folder / f"{number}.png")
        content = [{"type": "image"}, {"type": "text", "text": f"What is {number}?"}]
        prompt = [{"role": "user", "content": content}]
        records.append({"prompt": prompt, "images": [str(file)], "number": number, "solution": "a"})
    return write_jsonl(records, folder / "prompts.jsonl")


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def turn_text(template, turn, preceding=None):
    """Returns what a model writes for a text, or for a list of calls, through its stop token."""
    question = template.message("user", "QUESTION")
    opening, closing = template.reasoning_tags
    closing *= (preceding or template.generation_prompt).rstrip().endswith(opening.rstrip())
    if isinstance(turn, str):
        return closing + turn + template.end_of_turn
    text = template.render([question, template.message("assistant", "") | {"tool_calls": turn}])
    start = min(text.index(tag) for tag in ("<tool_call>", "<|tool_call>") if tag in text)
    return closing + text[start:].rstrip()


def script_turns(monkeypatch, say, log=None):
    """Makes the real decoding loop choose the turns that `say(index, copy)` lists.

    A turn is a text, a list of calls, or None, which is sampled. `log` is a file that gets the
    log-probability of every chosen token.
    """
    pick = loop._Sampler._pick

    @cache
    def scripted(tokenizer, index, copy, number, reply):
        if (turn := [*say(index, copy), None][number]) is None:
            return []
        preceding = reply and tokenizer.decode(reply.tokens, control_tokens=True)
        return tokenizer.encode(turn_text(tokenizer.template, turn, preceding))[0]

    def picking(self, logits, slots, running):
        log_probs, tool_use = logits.float().log_softmax(dim=1), self._pauses.__self__
        tokens = pick(self, logits, slots, running)
        for row, slot in enumerate(running):
            key = int(slots._samples[slot]), int(slots._copies[slot])
            turns = getattr(tool_use._episodes.get(key), "turns", [])
            ids = scripted(
                tool_use._tokenizer, *key, len(turns), turns[-1].reply if turns else None
            )
            if len(ids):
                tokens[row] = int(ids[slots._counts[slot]])
        if log:
            with log.open("a") as file:
                print(json.dumps(log_probs.gather(1, tokens[:, None])[:, 0].tolist()), file=file)
        return tokens

    monkeypatch.setattr(loop._Sampler, "_pick", picking)


def read_jsonl(file):
    return list(map(json.loads, Path(file).read_text().splitlines()))
