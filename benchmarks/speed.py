"""How fast do we train, beside transformers in a bare loop and beside ms-swift?

make bench DATA=questions.jsonl VIDEOS=clips.jsonl [ARGS="--workloads full --repeats 1"]

Each trainer is a new process, with the same checkpoint, samples in each step, precision, optimizer
and threads. On a CPU they take turns of a second; on a GPU they run one after another. A first step
warms up and is not timed. All but the bare loop read their data while they are timed.

Tokens are the samples' own, without padding. The share of peak is the arithmetic of computing each
sample alone, over the measured matrix-multiply rate: skipping repeated work can take it past 100%.
Memory is the trainer's resident peak plus its workers' private pages, or on a GPU its tensors.

Trials are added to trials.json in --out. speed.md and speed.svg there show each trainer's latest,
so workloads can be run one at a time. The exit code is 1 if a trainer fails, or if the losses or
the gradients' norms differ.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from contest import report
from contest.checkpoint import SIZES, default_size, make_checkpoint
from contest.peer import HAS_LIGER
from contest.report import OURS, Trial
from contest.watch import ROOT, Failed, race, train_command, watch
from contest.workloads import COMMON, WORKLOADS, Workload, prepare

from nemo_vlm.config.errors import UserError
from nemo_vlm.models.transformers.processor import INSTALL_TORCHVISION
from nemo_vlm.parallel.device.meters import matmul_flops
from nemo_vlm.resolve import load_config

HAS_GPU = torch.cuda.is_available()
PRECISION = "bf16-mixed" if HAS_GPU and torch.cuda.is_bf16_supported(False) else "32"
LIGER = "transformers+liger"
PEERS = {"transformers": "bare_loop.py", LIGER: "bare_loop.py", "ms-swift": "swift_loop.py"}
# ms-swift needs torchvision, and that needs the very torch it was built for.
SWIFT_PACKAGES = ("ms-swift==4.6.0", "torch==2.14.1", "torchvision==0.29.1", "qwen-vl-utils", "av")


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", type=Path, help="JSON Lines: questions about images, several on each")
    add("--videos", type=Path, help="JSON Lines: questions about videos")
    add("--workloads", nargs="*", choices=WORKLOADS, help="with none named, only report")
    usual = [OURS, *(peer for peer in PEERS if peer != LIGER or (HAS_GPU and HAS_LIGER))]
    add("--trainers", nargs="+", choices=[OURS, *PEERS], default=usual)
    add("--micro-batches", nargs="+", type=int, choices=[1, 2, 4, 8], help="the peers' sizes")
    add("--steps", type=int, default=20 if HAS_GPU else 2, help="timed steps in a trial")
    add("--repeats", type=int, default=3)
    add("--threads", type=int, default=torch.get_num_threads())
    add("--size", choices=SIZES, default=default_size())
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="more overrides for train.py")
    add("--out", type=Path, default=ROOT / "runs/bench")
    add("--swift-env", type=Path, help="where to install ms-swift (6 GB); by default in --out")
    options = parser.parse_args(arguments)
    options.out = options.out.resolve()
    options.swift_env = options.swift_env or options.out / "swift-env"
    options.micro_batches = options.micro_batches or ([2, 4, 8] if HAS_GPU else [1, 2])
    if options.workloads is None:
        options.workloads = [
            name
            for name, w in WORKLOADS.items()
            if (options.videos or not w.videos) and not w.lacks_torchvision
        ]
    if any(WORKLOADS[name].lacks_torchvision for name in options.workloads):
        parser.error(f"InternVL's processor needs torchvision: {INSTALL_TORCHVISION}")
    if min(options.steps, options.repeats, options.threads) < 1:
        parser.error("--steps, --repeats and --threads must be at least 1")
    if options.workloads and not options.data:
        parser.error("there is no data: add DATA=<file> to make bench, or --data")
    if "video" in options.workloads and not options.videos:
        parser.error("there are no videos: add VIDEOS=<file> to make bench, or --videos")
    for file in filter(None, (options.data, options.videos)):
        if not file.is_file():
            parser.error(f"{file} is not a file")
    return options


def swift_python(environment: Path) -> str:
    python, stamp = environment / "bin/python", environment / "installed.txt"
    if not stamp.exists() or stamp.read_text().split() != list(SWIFT_PACKAGES):
        print(f"Installing ms-swift in {environment}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *SWIFT_PACKAGES], check=True)
        stamp.write_text("\n".join(SWIFT_PACKAGES))
    return str(python)


def heats(workload: Workload, options: argparse.Namespace) -> list[tuple[list[str], int]]:
    """Who takes turns with whom, at which micro-batch size. A GPU has room for only one."""
    entered = [t for t in options.trainers if t != "ms-swift" or workload.suits_swift]
    first, *others = options.micro_batches
    peers = [trainer for trainer in entered if trainer != OURS]
    shared = [(entered, first), *((peers, size) for size in others)]
    if HAS_GPU:
        return [([trainer], size) for trainers, size in shared for trainer in trainers]
    return [(trainers, size) for trainers, size in shared if trainers]


def run_workload(name: str, options: argparse.Namespace, scratch: Path) -> Iterator[Trial | Failed]:
    workload, steps, began = WORKLOADS[name], 1 + options.steps, time.time()
    shape = workload.size or options.size
    model = workload.model or make_checkpoint(shape, [options.data], options.out / shape)
    data = (options.videos if workload.videos else options.data).resolve()
    cache = scratch / "cache"
    cache.mkdir()
    (options.out / "compiled").mkdir(exist_ok=True)
    (cache / "compiled").symlink_to(options.out / "compiled")  # the first step is not timed anyway
    overrides = [*COMMON, f"model.pretrained={model}", f"data.train={data}", *workload.overrides]
    overrides += [f"trainer.precision={PRECISION}", f"cache_dir={cache}", *options.set]
    config = load_config(overrides)
    sizes = options.micro_batches
    has_bare_loop = {"transformers", LIGER} & set(options.trainers)
    work = prepare(config, steps, sizes if has_bare_loop else [], scratch)
    conditions = work | {"model": config.model.pretrained, "threads": options.threads}
    conditions["precision"] = config.trainer.precision

    if workload.warm_cache and OURS in options.trainers:
        print(f"{name}: filling the feature cache", flush=True)
        watch(train_command(overrides, scratch / "fill"), scratch / "fill", steps, options.threads)
        if not any(file.is_file() for file in cache.glob("features/**/*")):
            raise Failed("train.py cached no features")

    def command(trainer: str, size: int, folder: Path) -> list[str]:
        if trainer == OURS:
            return train_command(overrides, folder)
        python = swift_python(options.swift_env) if trainer == "ms-swift" else sys.executable
        script = Path(__file__).parent / "contest" / PEERS[trainer]
        arguments = script, scratch / "job.json", size, folder / "run"
        return [python, *map(str, arguments), *["--liger"] * (trainer == LIGER)]

    for number, (trainers, size) in enumerate(heats(workload, options) * options.repeats):
        if not workload.warm_cache:
            shutil.rmtree(cache / "features", ignore_errors=True)
        folders = {trainer: scratch / f"{number}-{trainer}" for trainer in trainers}
        entrants = [(command(trainer, size, folder), folder) for trainer, folder in folders.items()]
        peak_flops = matmul_flops(torch.bfloat16 if HAS_GPU else torch.float32, seconds=2)
        for trainer, watched in zip(trainers, race(entrants, steps, options.threads), strict=True):
            if isinstance(watched, Failed):  # most likely out of memory, which others need not be
                yield Failed(f"{name}: {trainer} failed, with {watched}")
                continue
            rows = watched.rows
            if trainer == OURS and [row["train/tokens"] for row in rows] != work["tokens"]:
                raise Failed("train.py took other samples than the peers were given")
            attention = rows[0].get("attention") or _attention_note(folders[trainer] / "log.txt")
            if HAS_GPU and attention == "sdpa":
                print(f"{trainer} ran without flash attention: install flash-attn beside it.")
            yield work | {
                "workload": name,
                "trainer": trainer,
                "micro_batch": size,
                "attention": attention,
                "began": began,
                "conditions": conditions,
                "overrides": options.set,
                "lora": bool(config.peft),
                "seconds": [row["perf/step_s"] for row in rows],
                "losses": [row["train/loss"] for row in rows],
                "grad_norms": [row["train/grad_norm"] for row in rows],
                "memory_gb": rows[-1]["perf/peak_memory_gb"] if HAS_GPU else watched.host_gb,
                "peak_flops": peak_flops,
            }


def _attention_note(log: Path) -> str:
    found = re.search(r"Attention is .*", log.read_text())
    return found[0] if found else ""


def main(arguments: list[str] | None = None) -> int:
    options = parse_options(arguments)
    torch.set_num_threads(options.threads)
    options.out.mkdir(parents=True, exist_ok=True)
    file = options.out / "trials.json"
    trials, errors = json.loads(file.read_text()) if file.exists() else [], []
    for name in options.workloads:
        with tempfile.TemporaryDirectory(dir=options.out) as scratch:
            for trial in run_workload(name, options, Path(scratch)):
                if isinstance(trial, Failed):
                    errors.append(str(trial))
                    continue
                trials.append(trial)
                file.write_text(json.dumps(trials, indent=1))
                entry = report.Entry([trial])
                print(
                    f"{name}: {entry.name}: {entry.speed:,.0f} tokens/s, "
                    f"{trial['memory_gb']:.2f} GB",
                    flush=True,
                )
    results = report.standings(trials)
    (options.out / "speed.md").write_text(report.table(results))
    (options.out / "speed.svg").write_text(report.chart(results))
    print(f"\n{report.table(results)}\nThis table, its chart and the trials are in {options.out}")
    errors += report.disagreements(results)
    for problem in errors:
        print(problem, file=sys.stderr)
    return 1 if errors else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (UserError, Failed, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
