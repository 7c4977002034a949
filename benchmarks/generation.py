"""How fast do we answer, beside transformers' generate, and are the answers the same?

python benchmarks/generation.py a.jpg b.jpg ... [--model <folder or id>] [--new-tokens 32]

Both decode greedily, first about one image and then about all in a batch. Both times include
decoding the images and tokenizing, which the same code does. In fp32 it exits with 1 if the
tokens differ. In half precision near ties fall either way, and the answers part.
"""

import argparse
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any
from unittest.mock import patch

from contest.inputs import batch
from contest.peer import load_peer

from nemo_vlm.cli.launcher.console import configure_console
from nemo_vlm.config.errors import UserError
from nemo_vlm.data.conversation import Conversation
from nemo_vlm.generation.api import build_question
from nemo_vlm.resolve import load_config

Answers = list[list[int]]  # tokens, without the one that ended each


def ask_ours(session: Any, questions: list[Conversation], new_tokens: int) -> Answers:
    tokenizer = session.encoder.tokenizer
    settings = replace(session.config.generation, max_new_tokens=new_tokens, temperature=0.0)
    with patch.object(tokenizer, "decode_answer", wraps=tokenizer.decode_answer) as decode:
        session.ask(questions, settings)
    return [list(call.args[0]) for call in decode.call_args_list[-len(questions) :]]


def ask_transformers(
    model: Any, session: Any, questions: list[Conversation], new_tokens: int
) -> Answers:
    prompts = batch([session.encoder.prompt(q) for q in questions], session.config, True)
    inputs = {name: tensor.to(model.device) for name, tensor in prompts.items()}
    stop_ids = list(session.encoder.tokenizer.stop_ids)
    made = model.generate(
        **inputs,
        max_new_tokens=new_tokens,
        do_sample=False,
        repetition_penalty=1.0,
        eos_token_id=stop_ids,
        pad_token_id=stop_ids[0],
    )
    rows = made[:, inputs["input_ids"].shape[1] :].tolist()
    return [[token for token in row if token not in stop_ids] for row in rows]


def compare(askers: dict[str, Callable[[], Answers]], repeats: int) -> bool:
    """Prints a row of the table, and says whether all answers were the same."""
    seconds: dict[str, list[float]] = {name: [] for name in askers}
    answers = []
    for name, ask in [*askers.items()] * repeats:
        began = time.perf_counter()
        answers.append(ask())
        seconds[name].append(time.perf_counter() - began)
    same = all(each == answers[0] for each in answers)
    ours, theirs = seconds.values()
    times = [f"{median(own):.2f} ({min(own):.2f}–{max(own):.2f})" for own in (ours, theirs)]
    print(
        f"| {len(answers[0])} | {sum(map(len, answers[0]))} | {' | '.join(times)} "
        f"| {median(theirs) / median(ours):.2f}× | {'yes' if same else 'no'} |",
        flush=True,
    )
    return same


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("images", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--prompt", default="Describe this image in detail.")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--max-pixels", type=int, default=262144)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--precision", choices=["32", "bf16-mixed", "16-mixed"], default="32")
    parser.add_argument("--liger", action="store_true", help="gives transformers Liger's kernels")
    options = parser.parse_args()
    if min(options.new_tokens, options.repeats) < 1:
        parser.error("--new-tokens and --repeats must be at least 1")

    overrides = [f"model.pretrained={options.model}", f"data.max_pixels={options.max_pixels}"]
    config = load_config([*overrides, f"trainer.precision={options.precision}"], "generate")
    questions = [
        build_question(options.prompt, image, None, config.data) for image in options.images
    ]
    configure_console()
    from nemo_vlm.generation.session import Session  # only now, as megatron-core warns on import

    session = Session(config)
    setup, in_half = session.model.setup, options.precision != "32"
    model = load_peer(options.model, setup.dtype, in_half, options.liger)

    print("| Prompts | New tokens | nemo-vlm, s | transformers, s | Speed-up | Same tokens |")
    print("|--:|--:|--:|--:|--:|---|")
    agreements = []
    for count in sorted({1, len(questions)}):
        askers = {
            "nemo-vlm": partial(ask_ours, session, questions[:count]),
            "transformers": partial(ask_transformers, model, session, questions[:count]),
        }
        if count == 1 or setup.device.type == "cuda":
            for ask in askers.values():
                ask(2)  # warms up
        timed = {name: partial(ask, options.new_tokens) for name, ask in askers.items()}
        agreements.append(compare(timed, options.repeats))
    return 0 if in_half or all(agreements) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UserError as error:
        sys.exit(str(error))
