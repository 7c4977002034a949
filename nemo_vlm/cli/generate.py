"""The `nemo-vlm-generate` command: it answers one question, or a whole file or folder."""

import os
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from nemo_vlm.cli.app import command
from nemo_vlm.cli.launcher.launch import launch
from nemo_vlm.config.errors import require
from nemo_vlm.config.paths import absolute
from nemo_vlm.config.run import AnsweringConfig, RunConfig
from nemo_vlm.parallel.importing import importing_megatron
from nemo_vlm.printable import PipeSafeStream, printable


@dataclass(frozen=True)
class GenerateOptions:
    """The keys that only `nemo-vlm-generate` has."""

    prompt: str | None = None
    image: tuple[str, ...] = ()
    video: tuple[str, ...] = ()
    system: str | None = None
    out: Path | None = None  # the JSON Lines file for the answers to all of `data.val`


@command("generate", GenerateOptions)
def main(config: RunConfig, options: GenerateOptions) -> int:
    """Ask a model one question, and print only its answer. Or answer a whole file or folder.

    examples:
      nemo-vlm-generate model.pretrained=runs/mine image=cat.jpg prompt="What's this?"
      nemo-vlm-generate model.pretrained=runs/mine image=[a.png,b.png] prompt="What changed?"
      nemo-vlm-generate model.pretrained=runs/mine video=clip.mp4 generation.temperature=0.7
      nemo-vlm-generate model.pretrained=runs/mine data.val=questions.jsonl out=answers.jsonl
      nemo-vlm-generate model.pretrained=runs/mine data.val=photos prompt="Who?" out=answers.jsonl
    """
    if options.out:
        return _launch_bulk_generation(config, options, absolute(options.out))
    from nemo_vlm.generation.api import build_question

    # Validate the files before the model is loaded.
    build_question(options.prompt, options.image, options.video, config.data)
    return launch(AnsweringConfig(**vars(config)), partial(_generate_one, options))


def _launch_bulk_generation(config: RunConfig, options: GenerateOptions, out: Path) -> int:
    """Validates the settings, then launches the ranks that answer every record of `data.val`."""
    from nemo_vlm.run_folder.answer_file import check_output_file

    require(
        not (options.image or options.video),
        "image= and video= ask one question, and out= is for many. Name the files in data.val=.",
    )
    require(config.data.val, "There is nothing to answer. Add data.val= with a file or a folder.")
    check_output_file(out)
    system = config.data.system if options.system is None else options.system
    data = replace(config.data, prompt=options.prompt or config.data.prompt, system=system)
    status = launch(
        replace(AnsweringConfig(**vars(config)), data=data), partial(_generate_in_bulk, out)
    )
    if status > 128:  # stopped by a signal
        print(f"Run the same command to resume after the last answer in {out}.", file=sys.stderr)
    return status


def _generate_in_bulk(out: Path, config: RunConfig) -> None:
    with importing_megatron():
        from nemo_vlm.cli.bulk_generation import generate_answers

    generate_answers(config, out)


def _generate_one(options: GenerateOptions, config: RunConfig) -> None:
    """Answers one question. Rank 0 prints the answer, and nothing else reaches stdout."""
    from nemo_vlm.generation.api import LoadedModel

    # From here on, anything that a library prints goes to stderr, even from C code.
    with os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace") as out:
        os.dup2(2, 1)
        model = LoadedModel(config)
        answer = model.ask(
            options.prompt, image=options.image, video=options.video, system=options.system
        )
        if os.environ["RANK"] == "0":
            text = printable(answer) if out.isatty() else answer
            print(text, file=PipeSafeStream(out), flush=True)
