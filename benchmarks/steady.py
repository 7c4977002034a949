"""Does memory stay flat over a long run, and how long does a save hold up training?

python benchmarks/steady.py memory [--steps 2000] [train overrides]
python benchmarks/steady.py saves [--steps 60] [train overrides]
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import psutil
from lightning.pytorch import Callback, Trainer

SAVE_EVERY = 20
# About 50 million parameters, so that a checkpoint takes a while to write.
LARGE = ["model.decoder.hidden_size=1024", "model.decoder.num_layers=4", "data.global_batch_size=2"]


class Probe(Callback):
    """Notes rank 0's memory with that of its workers, and the time that it spends on saves."""

    def __init__(self, out: str) -> None:
        self.out = Path(out)
        self.memory: dict[int, tuple[float, int]] = {}
        self.held: dict[str, float] = {}  # seconds, by checkpoint
        self.current = ""

    def on_train_start(self, trainer: Trainer, _: Any) -> None:
        io: Any = trainer.strategy.checkpoint_io
        save, poll = trainer.save_checkpoint, io.poll

        def timed_save(path: Path) -> None:
            self.timed(io.wait)  # for the save before, if it is still being written
            self.current = path.name
            self.timed(lambda: save(path))

        trainer.save_checkpoint = timed_save  # type: ignore[assignment, method-assign]
        io.poll = lambda: self.timed(poll)

    def timed(self, work: Any) -> None:
        began = time.perf_counter()
        work()
        if self.current:
            self.held[self.current] = self.held.get(self.current, 0) + time.perf_counter() - began

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        step = trainer.global_step + 1
        if step % SAVE_EVERY == 0:  # just before a save, when no writer is running
            rank, total = psutil.Process(), 0
            for process in (rank, *rank.children()):
                with contextlib.suppress(psutil.Error):
                    total += process.memory_full_info().pss
            self.memory[step] = (total / 2**20, rank.num_fds())

    def on_train_end(self, trainer: Trainer, _: Any) -> None:
        if trainer.is_global_zero:
            self.out.write_text(json.dumps({"memory": self.memory, "held": self.held}))


def measure(steps: int, overrides: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        out, run = Path(folder, "probe.json"), Path(folder, "run")
        settings = [
            f"trainer.callbacks.probe={{_target_:benchmarks.steady.Probe,out:'{out}'}}",
            f"trainer.max_steps={steps}",
            f"checkpoint.every_n_steps={SAVE_EVERY}",
            f"run_dir={run}",
        ]
        subprocess.run(
            [sys.executable, "train.py", *settings, *overrides],
            cwd=Path(__file__).parents[1],
            stdout=subprocess.DEVNULL,
            check=True,
        )
        files = (run / f"checkpoints/step-{steps}").rglob("*")
        rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        return json.loads(out.read_text()) | {
            "megabytes": sum(file.stat().st_size for file in files) / 1e6,
            "step_s": [row["perf/step_s"] for row in rows if row["step"]],  # step 0 only validates
        }


def report_memory(steps: int, overrides: list[str]) -> None:
    memory = measure(steps, ["data.global_batch_size=8", "data.num_workers=1", *overrides])[
        "memory"
    ]
    print("step  memory (MiB)  open files")
    for step, (mebibytes, files) in list(memory.items())[::-1][:: max(1, len(memory) // 10)][::-1]:
        print(f"{step:>4}  {mebibytes:12.1f}  {files:10}")


def report_saves(steps: int, overrides: list[str]) -> None:
    for background in ("false", "true"):
        settings = [*LARGE, "trainer.val_generate_samples=1", f"checkpoint.background={background}"]
        found = measure(steps + 1, [*settings, "logger=none", *overrides])
        held = list(found["held"].values())[:-1]  # the run waits for its last save to end
        times = found["step_s"][1:]
        print(
            f"background={background}: a save of {found['megabytes']:.0f} MB holds up training for "
            f"{median(held):.2f} s (median of {len(held)}); "
            f"a step takes {median(times):.2f} s, and {sum(times) / len(times):.2f} s on average"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", choices=["memory", "saves"])
    parser.add_argument("--steps", type=int)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_intermixed_args()
    if options.question == "memory":
        report_memory(options.steps or 2000, options.overrides)
    else:
        report_saves(options.steps or 60, options.overrides)


if __name__ == "__main__":
    main()
