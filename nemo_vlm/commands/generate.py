"""nemo-vlm-generate"""

import os
import sys
from dataclasses import dataclass
from functools import partial

from nemo_vlm.commands.app import command
from nemo_vlm.config.run import RunConfig
from nemo_vlm.launcher.launch import launch
from nemo_vlm.printable import Forgiving, printable


@dataclass(frozen=True)
class Question:
    prompt: str | None = None
    image: tuple[str, ...] = ()
    video: tuple[str, ...] = ()
    system: str | None = None


@command("generate", Question)
def main(config: RunConfig, asked: Question) -> int:
    """Ask a model one question. Only its answer goes to stdout.

    examples:
      nemo-vlm-generate model.pretrained=runs/mine image=cat.jpg prompt="What's this?"
      nemo-vlm-generate model.pretrained=runs/mine image=[a.png,b.png] prompt="What changed?"
      nemo-vlm-generate model.pretrained=runs/mine video=clip.mp4 generation.temperature=0.7
    """
    from nemo_vlm.inference.api import pose

    pose(asked.prompt, asked.image, asked.video, config.data)  # a bad file shows before the wait
    return launch(config, partial(_generate, asked))


def _generate(asked: Question, config: RunConfig) -> None:
    from nemo_vlm.inference.api import Model

    # From here on, whatever a library prints, from C too, goes to stderr.
    with os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace") as out:
        os.dup2(2, 1)
        model = Model(config)
        answer = model.ask(asked.prompt, image=asked.image, video=asked.video, system=asked.system)
        if os.environ["RANK"] == "0":
            print(printable(answer) if out.isatty() else answer, file=Forgiving(out), flush=True)
