"""Verifies the transformers backend on each tiny architecture, for docs/architectures.md.

`python -m tests.support.architecture_report [TYPE ...]` runs them, and rewrites their rows.
"""

import re
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from nemo_vlm.data.batching.packing import pack
from nemo_vlm.data.dataset import open_datasets
from nemo_vlm.generation.loop import generate
from nemo_vlm.generation.sampling import SamplingOptions
from nemo_vlm.generation.session import Session
from nemo_vlm.resolve import load_config
from tests.support import plain_loop
from tests.support.architectures import ARCHITECTURES, MODEL_TYPES, make_checkpoint
from tests.support.plain_loop import PlainLoop, examples
from tests.support.ranks import run_ranks

PAGE = Path(__file__).parents[2] / "docs" / "architectures.md"
SHORTCUTS = ("sequence packing", "shared prefixes", "reused image features", "the fused loss")
TOKENS = 5
_ROW = re.compile(r"^\| `([\w.-]+)` \|.*\n", re.MULTILINE)


def documented_rows():
    return {match[1]: match[0] for match in _ROW.finditer(PAGE.read_text())}


def verify(model_type, folder):
    """Trains, exports and generates, asserts that all equal transformers', and returns its row."""
    checkpoint = make_checkpoint(model_type, folder / "checkpoint")
    output, ours = plain_loop.train(model_type, checkpoint, folder)
    reference = PlainLoop(model_type, checkpoint)
    np.testing.assert_allclose(ours, reference.train(model_type), rtol=1e-4)

    export, samples = folder / "run" / "hf", examples(model_type, 0)
    exported = PlainLoop(model_type, export)
    assert not exported.loading["missing_keys"]
    written, source = (load_file(each / "model.safetensors") for each in (export, checkpoint))
    assert {k: v.shape for k, v in written.items()} == {k: v.shape for k, v in source.items()}
    exported.processor = reference.processor
    with torch.no_grad():
        torch.testing.assert_close(
            exported.loss(samples), reference.loss(samples), rtol=1e-4, atol=0
        )

    config = load_config(plain_loop.arguments(model_type, export, folder))
    ((answers, is_batched),) = run_ranks(config, _answers)
    for answer, sample in zip(answers, samples, strict=True):
        tokens, probabilities = (
            each[: len(answer.tokens)] for each in exported.answer(sample, TOKENS)
        )
        assert answer.tokens == tokens
        np.testing.assert_allclose(answer.probabilities[: len(tokens)], probabilities, rtol=1e-4)

    turned_on = re.search(r"The self-check turned on (.*?)\.", output)
    marks = [bool(turned_on) and name in turned_on[1] for name in SHORTCUTS]
    marks += [is_batched, bool(ARCHITECTURES[model_type].video)]
    return f"| `{model_type}` | " + " | ".join("yes" if mark else "no" for mark in marks) + " |\n"


def _answers(config):
    """Returns the greedy answers to the first step's questions, and whether they were batched."""
    session = Session(config)
    dataset, encoder = open_datasets(config, session.encoder)[0], session.encoder
    prompts = [encoder.prompt(dataset[index]) for index in range(config.data.global_batch_size)]
    packs, settings = pack(prompts, config.data), config.generation
    loaded = (encoder.with_media(each, prompts) for each in packs)
    settings = type(settings)(**vars(settings) | {"max_new_tokens": TOKENS})
    stops, options = encoder.tokenizer.stop_ids, SamplingOptions(probabilities=True)
    continuations = generate(session.model, packs, loaded, stops, settings, options)
    return sorted(continuations, key=lambda each: each.index), session.model._joins_answers


def main(model_types):
    rows = documented_rows()
    for model_type in model_types:
        rows.pop(model_type, None)
        with tempfile.TemporaryDirectory() as folder:
            try:
                rows[model_type] = verify(model_type, Path(folder))
                print(rows[model_type], end="", flush=True)
            except Exception:
                print(f"{model_type} FAILED: {traceback.format_exc()[-1500:]}", flush=True)
    before, rule, after = _ROW.sub("", PAGE.read_text()).partition(
        "|---|---|---|---|---|---|---|\n"
    )
    PAGE.write_text(before + rule + "".join(row for _, row in sorted(rows.items())) + after)


if __name__ == "__main__":
    main(sys.argv[1:] or MODEL_TYPES)
