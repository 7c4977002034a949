"""How much time does `generation.json_schema` add to decoding?

python benchmarks/schema.py [--batch 16] [--new-tokens 32] [setting ...]

The settings are those of nemo-vlm-generate, and by default name SmolVLM-256M. The prompts are a
few words with no image, so nearly all the time is decoding. Every answer is sampled to the same
length: with the schema it is too long to finish, and without it no token stops it.
"""

import argparse
import json
import time
from dataclasses import replace
from statistics import median
from unittest.mock import patch

from nemo_vlm.cli.launcher.console import configure_console
from nemo_vlm.generation.api import LoadedModel, build_question
from nemo_vlm.resolve import load_config

ITEM = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 30}, "price": {"type": "number"}},
    "required": ["name", "price"],
    "additionalProperties": False,
}
SCHEMA = json.dumps({"type": "array", "items": ITEM, "minItems": 100})


def timed(method, spent: list[float]):
    """Returns the method, changed to append the seconds of each call to `spent`."""

    def call(*arguments):
        start = time.perf_counter()
        result = method(*arguments)
        spent.append(time.perf_counter() - start)
        return result

    return call


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "settings", nargs="*", default=["model.pretrained=HuggingFaceTB/SmolVLM-256M-Instruct"]
    )
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    configure_console()
    config = load_config(options.settings, "generate")
    session = LoadedModel(config).session
    from nemo_vlm.generation.guides import SchemaGuide  # only now, as megatron-core warns on import

    tokenizer, in_guide = session.encoder.tokenizer, []
    for name in ("start", "mask", "advance"):
        setattr(SchemaGuide, name, timed(getattr(SchemaGuide, name), in_guide))

    def seconds(batch: int, schema: str | None, tokens: int) -> float:
        questions = [build_question("List some prices.", None, None, config.data)] * batch
        settings = replace(
            config.generation, json_schema=schema, max_new_tokens=tokens, temperature=1.0
        )
        with patch.object(tokenizer, "stop_ids", tokenizer.stop_ids if schema else ()):
            start = time.perf_counter()
            answers = session.ask(questions, settings)
        assert all(answer.cut_off for answer in answers)
        return time.perf_counter() - start

    seconds(1, None, 2)  # warms up
    print(f"Compiling the schema: {seconds(1, SCHEMA, 1) - seconds(1, None, 1):.2f} s\n")
    print("| Batch | Without, s | With the schema, s | Extra time | Share spent on the schema |")
    print("|--:|--:|--:|--:|--:|")
    for batch in options.batch:
        in_guide.clear()
        runs = [
            [seconds(batch, schema, options.new_tokens) for schema in (None, SCHEMA)]
            for _ in range(options.repeats)
        ]
        free, constrained = zip(*runs, strict=True)
        cells = [f"{median(t):.3f} ({min(t):.3f}–{max(t):.3f})" for t in (free, constrained)]
        extra, share = median(constrained) / median(free) - 1, sum(in_guide) / sum(constrained)
        print(f"| {batch} | {' | '.join(cells)} | {extra:+.1%} | {share:.1%} |")


if __name__ == "__main__":
    main()
