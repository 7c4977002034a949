"""How fast are answers in bulk, beside transformers' batched generate, and are they the same?

python benchmarks/bulk.py val.jsonl [--model <folder or id>] [--records 64]

Both decode greedily in fp32. Our time is all of the command's work but loading the weights: with an
empty cache_dir, it indexes the file, answers and writes. transformers' time is that of tokenizing
and decoding the images, with our code, and of generate, at the fastest of its batch sizes. Exits
with 1 if an answer differs.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
import transformers
from generation import ask_transformers

from nemo_vlm.cli.launcher.console import configure_console
from nemo_vlm.config.errors import UserError
from nemo_vlm.resolve import load_config


def ours(session: Any, config: Any) -> list[str]:
    from nemo_vlm.cli import bulk_generation

    with tempfile.TemporaryDirectory() as folder:
        out, config = Path(folder, "answers.jsonl"), replace(config, cache_dir=folder)

        def loaded(config: Any, **_: Any) -> Any:
            session.config = replace(session.config, data=config.data, cache_dir=folder)
            session.model.run = session.config
            session.model.bare_chunks[0].feature_cache = None
            return session

        with (
            patch.object(bulk_generation, "Session", loaded),
            patch.object(bulk_generation, "print_rank_zero"),
        ):
            bulk_generation.generate_answers(config, out)
        lines = out.read_text().splitlines()
    return [json.loads(line)["messages"][-1]["content"] for line in lines]


def theirs(model: Any, session: Any, questions: list[Any], size: int, new_tokens: int) -> list[str]:
    return [
        session.encoder.tokenizer.decode_answer(tokens)
        for start in range(0, len(questions), size)
        for tokens in ask_transformers(model, session, questions[start : start + size], new_tokens)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--records", type=int, default=64)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--max-pixels", type=int, default=262144)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()

    overrides = [f"model.pretrained={options.model}", f"data.max_pixels={options.max_pixels}"]
    overrides += [f"data.val={options.data}", f"data.max_samples={options.records}", "out=unused"]
    overrides += [f"generation.max_new_tokens={options.new_tokens}", "trainer.precision=32"]
    config = load_config(overrides, "generate")
    configure_console()
    from nemo_vlm.data.dataset import open_validation
    from nemo_vlm.generation.session import Session  # only now, as megatron-core warns on import

    session = Session(config)
    dataset = open_validation(config, session.encoder)
    questions = [dataset[index] for index in range(len(dataset))]
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        options.model, dtype=torch.float32
    ).to(session.model.setup.device)
    session.ask(questions[:1], config.generation)  # both warm up
    theirs(model, session, questions[:1], 1, options.new_tokens)

    askers = {"nemo-vlm": lambda: ours(session, config)} | {
        f"transformers, {size} at once": lambda size=size: theirs(
            model, session, questions, size, options.new_tokens
        )
        for size in options.batch_sizes
    }
    seconds: dict[str, list[float]] = {name: [] for name in askers}
    answers = []
    for name, ask in [*askers.items()] * options.repeats:
        began, used = time.perf_counter(), sum(os.times()[:4])  # with the ended workers'
        answers.append(ask())
        seconds[name].append(time.perf_counter() - began)
        used = sum(os.times()[:4]) - used
        print(f"{name}: {seconds[name][-1]:.1f} s, and {used:.1f} s of CPU time", flush=True)
    own, *others = map(median, seconds.values())
    same = sum(len(set(each)) == 1 for each in zip(*answers, strict=True))
    print(
        f"{len(questions)} questions on {len(set(dataset.media_groups))} images take "
        f"{own / min(others):.2f} of transformers' best time. {same} answers are the same."
    )
    return 0 if same == len(questions) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UserError as error:
        sys.exit(str(error))
