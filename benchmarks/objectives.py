"""How fast are a DPO step and a GRPO step, beside TRL's?

    python benchmarks/objectives.py vqa-rad/train.jsonl [--workloads dpo grpo] [--steps 1]

Both train the real SmolVLM-256M on the same records in LLaVA's form, each on another image of one
tile. A pair's rejected answer is another record's. As in speed.py they take turns of a second, and
a first step is not timed. In the workloads with a tool, every rollout has two turns.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
import transformers
from contest.watch import Failed, race, train_command

from nemo_vlm.data.encoding.template import with_tools

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


class Workload(NamedTuple):
    objective: str
    batch: int  # records in a step
    lora: bool = False
    settings: dict[str, Any] = {}  # noqa: RUF012  (under the names that TRL and we share)
    tool: str | None = None  # of contest/two_turns.py, which every rollout calls once


TWO_TURNS = {"num_generations": 8, "max_completion_length": 256, "max_tool_calling_iterations": 1}
WORKLOADS = {
    "dpo": Workload("dpo", 2),
    "dpo-lora": Workload("dpo", 2, lora=True),
    "grpo": Workload("grpo", 1, settings={"num_generations": 8, "max_completion_length": 16}),
    "text-tool": Workload("grpo", 1, settings=TWO_TURNS, tool="read"),
    "image-tool": Workload("grpo", 1, lora=True, settings=TWO_TURNS, tool="show"),
}


def write_records(data: Path, workload: Workload, count: int, out: Path) -> None:
    def turn(role: str, text: str, *first: dict[str, str]) -> list[dict[str, Any]]:
        return [{"role": role, "content": [*first, {"type": "text", "text": text}]}]

    records = map(json.loads, data.read_text().splitlines())
    by_image = {record["image"]: record["conversations"] for record in records}
    answers = [answer["value"] for _, answer in by_image.values()]
    with out.open("w") as file:
        for image, (question, answer) in list(by_image.items())[:count]:
            asked = question["value"].removeprefix("<image>").strip()
            record = {"images": [str(data.parent / image)]}
            record["prompt"] = turn("user", asked, {"type": "image"})
            if workload.objective == "dpo":
                record["chosen"] = turn("assistant", answer["value"])
                other = next(text for text in answers if text != answer["value"])
                record["rejected"] = turn("assistant", other)
            print(json.dumps(record), file=file)


def compare(name: str, data: Path, steps: int, scratch: Path) -> str:
    workload, records = WORKLOADS[name], scratch / "records.jsonl"
    write_records(data, workload, workload.batch * (1 + steps), records)
    job = workload._asdict() | {"model": MODEL, "records": str(records)}
    if workload.tool:
        job["template"] = with_tools(
            transformers.AutoProcessor.from_pretrained(MODEL).chat_template
        )
    (scratch / "job.json").write_text(json.dumps(job))
    overrides = [
        *("model=auto", f"model.pretrained={MODEL}", f"objective={workload.objective}"),
        *(f"objective.{key}={value}" for key, value in workload.settings.items()),
        *["objective.rewards=nemo_vlm.objectives.grpo.rewards.hash_reward"]
        * (workload.objective == "grpo"),
        *(f"data.train={records}", f"data.global_batch_size={workload.batch}"),
        *("data.shuffle=false", "data.max_pixels=262144", f"cache_dir={scratch / 'cache'}"),
        *("logger=none", f"peft={'lora' if workload.lora else 'none'}"),
    ]
    if tool := workload.tool:
        forced = f"{{_target_:benchmarks.contest.forced_turns.ForcedTurns,tool:{tool}}}"
        overrides += [f"objective.tools=benchmarks.contest.two_turns.{tool}"]
        overrides += ["data.chat_template=with_tools", f"trainer.callbacks.turns={forced}"]
    script = Path(__file__).parent / "contest/trl_loop.py"
    peer = [sys.executable, *map(os.fspath, (script, scratch / "job.json", scratch / "trl/run"))]
    entrants = [(train_command(overrides, scratch / "us"), scratch / "us"), (peer, scratch / "trl")]
    figures = []
    for result in race(entrants, 1 + steps, torch.get_num_threads()):
        if isinstance(result, Failed):
            sys.exit(f"{name}: a trainer failed, with {result}")
        for row in result.rows if workload.tool else ():
            if (row["train/tools/call_frequency"], row["train/tools/failure_frequency"]) != (1, 0):
                sys.exit(f"{name}: a trainer's rollouts did not each call the tool once: {row}")
        figures.append((fmean(row["perf/step_s"] for row in result.rows[1:]), result.host_gb))
    (ours, our_gb), (theirs, their_gb) = figures
    return (
        f"| {name} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.1f}× "
        f"| {our_gb:.1f} | {their_gb:.1f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=1, help="timed steps")
    options = parser.parse_args()
    print(
        "| Work | Our step, s | TRL's | Speed | Our peak, GB | TRL's |\n|---|--:|--:|--:|--:|--:|"
    )
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            print(compare(name, options.data.resolve(), options.steps, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
