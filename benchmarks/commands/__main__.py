"""Times every command and Python entry point as a whole process, beside what users run instead.

    python -m benchmarks.commands [--only generate export] [--scales 1] [--repeats 3]

Each runs on a small input and on one ten times as large, with an empty cache_dir. The first call
makes the inputs, which take 6 GB. Exits with 1 if a single question gets another answer than
transformers gives. The other outputs are not compared.
"""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from huggingface_hub import snapshot_download

import nemo_vlm
from benchmarks.commands.cases import SCALES, Case, Command, cases
from benchmarks.commands.measure import Measurement, measure
from benchmarks.contest.watch import Failed

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
HEADER = (
    "| Call | Input | Time, s | Memory, GB | Peer | Its time, s | Its memory, GB | Speed-up |\n"
    "|---|---|--:|--:|---|--:|--:|--:|"
)


class Results:
    """Measures each command `repeats` times, even if several cases share it as their peer."""

    def __init__(self, scratch: Path, repeats: int) -> None:
        self.scratch, self.repeats = scratch, repeats
        self.measurements: dict[Command, list[Measurement]] = defaultdict(list)
        self.outputs: dict[Command, str] = {}

    def row(self, case: Case) -> str:
        """Runs the case and its peer in turns, and returns their medians as a table's row."""
        for command in filter(None, [case.ours, case.peer] * self.repeats):
            if len(self.measurements[command]) < self.repeats:
                self._run(command)
        if case.same_output and self.outputs[case.ours] != self.outputs[case.peer]:
            raise Failed(
                f"{case.name} answered {self.outputs[case.ours]!r}, "
                f"and {case.peer_name} {self.outputs[case.peer]!r}."
            )
        ours = self._median(case.ours)
        cells = [f"`{case.name}`", case.size, f"{ours.seconds:.1f}", f"{ours.gigabytes:.2f}"]
        if not case.peer:
            return f"| {' | '.join(cells)} | | | | |"
        peer = self._median(case.peer)
        cells += [case.peer_name, f"{peer.seconds:.1f}", f"{peer.gigabytes:.2f}"]
        return f"| {' | '.join(cells)} | {peer.seconds / ours.seconds:.2f}× |"

    def _run(self, command: Command) -> None:
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            private = dict.fromkeys(("XDG_CACHE_HOME", "HF_DATASETS_CACHE"), f"{folder}/cache")
            environment = os.environ | private | {"WANDB_MODE": "offline"}
            self.measurements[command].append(measure(command, Path(folder), environment))
            self.outputs[command] = Path(folder, "stdout").read_text().strip()
        os.sync()  # or the next command would wait for this one's writes

    def _median(self, command: Command) -> Measurement:
        runs = self.measurements[command]
        return Measurement(median(r.seconds for r in runs), median(r.gigabytes for r in runs))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = [case.name for case in cases(MODEL, Path(), 1)]
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="CALL")
    parser.add_argument("--scales", nargs="+", type=int, choices=SCALES, default=SCALES)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("runs/bench-commands"))
    options = parser.parse_args()

    # A local folder, so that no time goes to asking the Hub for a newer revision.
    model = snapshot_download(
        MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"], ignore_patterns=["*/*"]
    )
    inputs = options.out.absolute() / "inputs"
    if not (complete := inputs / "complete").exists():
        inputs.mkdir(parents=True, exist_ok=True)
        # In another process, as a child's peak memory starts at that of its parent.
        command = [sys.executable, "-m", "benchmarks.commands.inputs", model, str(inputs)]
        subprocess.run(command, check=True, stdout=sys.stderr)
        complete.touch()
    compileall.compile_dir(Path(nemo_vlm.__file__).parent, quiet=1)  # as pip does for the peers

    print(HEADER)
    results = Results(inputs.parent, options.repeats)
    for sizes in zip(*(cases(model, inputs, scale) for scale in options.scales), strict=True):
        for case in sizes:
            if case.name in options.only:
                print(results.row(case), flush=True)


if __name__ == "__main__":
    try:
        main()
    except Failed as error:
        sys.exit(str(error))
