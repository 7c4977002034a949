"""transformers' own Qwen processors, run without torchvision, which they need only for pixels."""

import importlib
import sys
from contextlib import contextmanager
from unittest import mock

import torch
import transformers
from transformers.video_utils import VideoMetadata

_CLASSES = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL", "qwen3_vl": "Qwen3VL"}


@contextmanager
def qwen_processor(folder, family):
    """The folder's processor. Its videos must be `blank_clip`s, which hold no pixels."""
    stand_ins = (
        "torchvision",
        *(f"torchvision.transforms{n}" for n in ("", ".v2", ".v2.functional")),
    )
    kind = "qwen3_vl" if family == "qwen3_vl" else "qwen2_vl"
    sys.modules.update({name: mock.Mock() for name in stand_ins})
    try:
        module = importlib.import_module(f"transformers.models.{kind}.video_processing_{kind}")
    finally:
        for name in stand_ins:
            del sys.modules[name]
    videos = getattr(module, f"{_CLASSES[kind]}VideoProcessor")
    whole = getattr(transformers, f"{_CLASSES[family]}Processor")

    def resize(self, image, size, **_):
        return image.new_empty(*image.shape[:-2], size.height, size.width)

    pixels = {"do_convert_rgb": False, "do_rescale": False, "do_normalize": False}
    with (
        mock.patch.object(module.BaseVideoProcessor.__bases__[-1], "resize", resize),
        mock.patch.object(whole, "check_argument_for_proper_class"),
    ):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        yield whole(
            transformers.Qwen2VLImageProcessorPil.from_pretrained(folder),
            tokenizer,
            videos.from_pretrained(folder, **pixels),
            chat_template=tokenizer.chat_template,
        )


def blank_clip(video):
    """One of our `Video`s, as a processor's arguments."""
    frames = len(video.times)
    return {
        "videos": [torch.empty(frames, 3, video.height, video.width, device="meta")],
        "video_metadata": [VideoMetadata(total_num_frames=frames, fps=frames / video.duration)],
    }
