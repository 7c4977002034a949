"""What is trained, and the same steps written out for the peers."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from contest.inputs import batch
from transformers.utils import is_torchvision_available

from nemo_vlm.config.run import RunConfig
from nemo_vlm.data.batching.loader import worker_count
from nemo_vlm.data.batching.packing import pack
from nemo_vlm.data.batching.steps import StepSampler
from nemo_vlm.data.conversation import Conversation
from nemo_vlm.data.dataset import open_datasets
from nemo_vlm.data.encoding.encoder import open_encoder
from nemo_vlm.data.encoding.sample import Sample
from nemo_vlm.planning.flops import FlopCounter, training_flops

COMMON = (
    *("model=auto", "data.global_batch_size=8", "data.val_fraction=0", "logger=none"),
    *("optim.schedule=constant", "optim.warmup_steps=0"),
)
_IMAGES = "data.max_pixels=401408"
_INTERNVL = "internvl3-2b-quarter"  # it has no native family
_READ_AHEAD = 4  # steps beyond the last, so that a peer's workers stay as busy as ours


@dataclass(frozen=True)
class Workload:
    title: str
    overrides: tuple[str, ...]
    model: str | None = None  # None is the benchmark's own checkpoint
    size: str | None = None  # of that checkpoint; None is what --size names
    videos: bool = False
    warm_cache: bool = False  # by an untimed run of the same steps; otherwise it starts empty

    @property
    def suits_swift(self) -> bool:
        """It picks a video's frames in its own way, and here it only trains Qwen, without LoRA."""
        is_qwen = self.model is None and self.size != _INTERNVL
        return is_qwen and not self.videos and "peft=lora" not in self.overrides

    @property
    def lacks_torchvision(self) -> bool:
        return self.size == _INTERNVL and not is_torchvision_available()


WORKLOADS = {
    "full": Workload("Full fine-tune, shuffled questions", (_IMAGES,)),
    "frozen": Workload(
        "Vision encoder frozen, features cached",
        (_IMAGES, "model.freeze=[vision]"),
        warm_cache=True,
    ),
    "grouped": Workload("Questions grouped by image", (_IMAGES, "data.group_by_media=true")),
    "video": Workload("Video", ("data.video_max_tokens=512",), videos=True),
    "experts": Workload("Qwen3-VL with experts", (_IMAGES,), size="qwen3-vl-30b-a3b-quarter"),
    "linear": Workload("Qwen3.5", (_IMAGES,), size="qwen3.5-4b-quarter"),
    "internvl-full": Workload("InternVL, full fine-tune", (), size=_INTERNVL),
    "internvl-frozen": Workload(
        "InternVL, vision encoder frozen, features cached",
        ("model.freeze=[vision]",),
        size=_INTERNVL,
        warm_cache=True,
    ),
    "internvl-grouped": Workload(
        "InternVL, questions grouped by image", ("data.group_by_media=true",), size=_INTERNVL
    ),
    "qwen-lora": Workload(
        "LoRA, vision encoder frozen, no feature cache",
        (_IMAGES, "peft=lora", "feature_cache.enabled=false"),
    ),
    "lora": Workload(
        "SmolVLM-256M with LoRA, cache cold",
        ("peft=lora", "data.max_pixels=262144"),
        model="HuggingFaceTB/SmolVLM-256M-Instruct",
    ),
}


def prepare(
    config: RunConfig, steps: int, micro_batches: Sequence[int], folder: Path
) -> dict[str, list[int]]:
    """Writes the peers' `job.json` and what it names. Gives each step's tokens and FLOPs."""
    encoder = open_encoder(config)
    dataset, _ = open_datasets(config, encoder)
    order = StepSampler(dataset, config, shuffle=config.data.shuffle, ranks=1)
    conversations = [
        [dataset[index] for index in order.samples(step).tolist()]
        for step in range(steps + _READ_AHEAD)
    ]
    records = (json.dumps(_record(each)) + "\n" for step in conversations for each in step)
    (folder / "records.jsonl").write_text("".join(records))
    samples = [list(map(encoder.encode, step)) for step in conversations[:steps]]
    for size in micro_batches:
        for number, step in enumerate(samples):
            batches = [batch(step[at : at + size], config) for at in range(0, len(step), size)]
            torch.save(batches, folder / f"{size}-{number}.pt")
    job = {
        "model": config.model.pretrained,
        "family": config.model.family,
        "inputs": str(folder),
        "records": str(folder / "records.jsonl"),
        "steps": steps,
        "batch_size": config.data.global_batch_size,
        "max_pixels": config.data.max_pixels,
        "workers": worker_count(config.data, config.trainer),
        "bf16": config.trainer.precision == "bf16-mixed",
        "freeze_vision": "vision" in config.model.freeze and not config.peft,
        "lora": config.peft and {"r": config.peft.rank, "lora_alpha": config.peft.alpha},
        "optim": asdict(config.optim),
    }
    (folder / "job.json").write_text(json.dumps(job))
    return {
        "tokens": [sum(map(len, step)) for step in samples],
        "flops": [_plain_flops(step, config) for step in samples],
    }


def _plain_flops(samples: list[Sample], config: RunConfig) -> int:
    """Of each sample computed alone: nothing shared or cached, and no padding."""
    costs, total = FlopCounter(config.model), 0
    for each in pack(samples, config.data, share=False):
        lengths = each.boundaries.query_lengths, each.boundaries.key_lengths
        forward = costs.pack(each.grids, *lengths, len(each.targets))
        total += training_flops(forward, config.trained_in_full, config.trained_parts)
    return total


def _record(conversation: Conversation) -> dict[str, Any]:
    """In ms-swift's form, for text and image files."""
    messages = [
        {
            "role": turn.role,
            "content": "".join(part if isinstance(part, str) else "<image>" for part in turn.parts),
        }
        for turn in conversation.turns
    ]
    return {"messages": messages, "images": [str(media.file) for media in conversation.media]}
