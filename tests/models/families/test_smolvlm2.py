"""SmolVLM2 against transformers' model and its own processor."""

import importlib
import json
import math
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from peft import PeftModel
from PIL import Image
from transformers.video_utils import VideoMetadata

from nemo_vlm.checkpoint.hf.assets import write_assets
from nemo_vlm.data.encoding.encoder import SampleEncoder
from nemo_vlm.data.encoding.tokenizer import load_tokenizer
from nemo_vlm.models.native.model import NativeModel
from nemo_vlm.models.smolvlm.media import in_words
from nemo_vlm.parallel.groups import ProcessGroups
from nemo_vlm.planning.shapes import weight_shapes
from tests.models.families.test_real_weights import discs
from tests.support.answers import MORE_STOPS, answers, as_ids
from tests.support.commands import run_command
from tests.support.config import make_config
from tests.support.published import edit_json, tiny_checkpoint
from tests.support.records import write_video
from tests.support.reference import (
    Inputs,
    assert_same_history,
    assert_same_weights,
    load_model,
    mean_loss,
    train,
    train_reference,
    write_examples,
)
from tests.support.samples import as_messages, chat, unread_video

pytestmark = pytest.mark.slow

PARAMETERS = {
    "smolvlm2_256m": 256_484_928,
    "smolvlm2_500m": 507_482_304,
    "smolvlm2_2_2b": 2_246_784_880,
}
# As in the 2.2B model, whose tiles have a margin that no patch covers.
MARGIN = {"vision_config": {"image_size": 52}, "scale_factor": 3}


def tiny_smolvlm2(folder, **changes):
    """Saves a small SmolVLM again, as transformers' SmolVLM2, whose tensors are the same."""
    tiny_checkpoint("smolvlm", folder, **changes)
    edit_json(
        folder / "config.json",
        architectures=["SmolVLMForConditionalGeneration"],
        model_type="smolvlm",
        vision_config={"model_type": "smolvlm_vision"},
    )
    load_model(folder).save_pretrained(folder)
    edit_json(folder / "processor_config.json", processor_class="SmolVLMProcessor")
    edit_json(
        folder / "preprocessor_config.json",
        processor_class="SmolVLMProcessor",
        image_processor_type="SmolVLMImageProcessor",
        video_sampling={"fps": 1, "max_frames": 64, "video_size": {"longest_edge": 32}},
    )
    return folder


def _resize(self, image, size, resample, **_):
    """Resizes frames with Pillow, as training does, in place of torchvision."""
    frames = image.flatten(0, -4).permute(0, 2, 3, 1).numpy()
    pictures = [Image.fromarray(f).resize((size.width, size.height), resample) for f in frames]
    resized = torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2)
    return resized.unflatten(0, image.shape[:-3])


def _normalize(self, images, do_rescale, scale, do_normalize, mean, std):
    return (images * scale - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)


@pytest.fixture
def processor_of(monkeypatch):
    """Returns a loader of a folder's processor, which runs without torchvision and num2words."""
    package = "transformers.models.smolvlm"
    stand_ins = [
        "torchvision",
        *(f"torchvision.transforms{n}" for n in ("", ".v2", ".v2.functional")),
    ]
    sys.modules.update({name: mock.Mock() for name in stand_ins})
    try:
        videos = importlib.import_module(f"{package}.video_processing_smolvlm")
    finally:
        for name in stand_ins:
            del sys.modules[name]
    whole = importlib.import_module(f"{package}.processing_smolvlm")
    backend = videos.BaseVideoProcessor.__bases__[-1]
    monkeypatch.setattr(backend, "resize", _resize)
    monkeypatch.setattr(backend, "rescale_and_normalize", _normalize)
    monkeypatch.setattr(whole, "num2words", in_words)
    monkeypatch.setattr(whole.SmolVLMProcessor, "check_argument_for_proper_class", mock.Mock())

    def load(folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        return whole.SmolVLMProcessor(
            transformers.SmolVLMImageProcessorPil.from_pretrained(folder),
            tokenizer,
            videos.SmolVLMVideoProcessor.from_pretrained(folder, do_convert_rgb=False),
            json.loads((folder / "processor_config.json").read_text())["image_seq_len"],
            chat_template=tokenizer.chat_template,
        )

    return load


def clip_inputs(frames, fps):
    metadata = VideoMetadata(total_num_frames=len(frames), fps=fps, duration=len(frames) / fps)
    return {"videos": [frames], "video_metadata": [metadata], "do_sample_frames": True}


class SmolVLM2Inputs(Inputs):
    def __init__(self, processor):
        self.processor, self.tokenizer = processor, processor.tokenizer

    def _encode(self, example, **options):
        text = self.processor.apply_chat_template(example.messages(), **options)
        images = [Image.open(file).convert("RGB") for file in example.images]
        media = {"images": images} if images else {}
        for clip in example.clips:
            frames = np.stack([Image.open(frame) for frame in clip.frames])
            media = clip_inputs(torch.from_numpy(frames).permute(0, 3, 1, 2), clip.fps)
        return dict(self.processor(text=text, **media, return_tensors="pt"))


def examples_in(folder):
    """Returns the usual examples, except that the processor cannot mix an image and a video."""
    examples, data = write_examples(folder, "qwen2_vl")
    (clip,) = examples[6].clips
    turns = [("user", ["Watch ", clip, "Well?"]), examples[6].turns[1]]
    examples[6] = replace(examples[6], turns=turns)
    data.write_text("".join(json.dumps(example.record()) + "\n" for example in examples))
    return examples, data


@pytest.mark.exhaustive
@pytest.mark.parametrize("changes", [{}, MARGIN], ids=["whole", "margin"])
def test_three_steps_and_greedy_answers_equal_transformers(tmp_path, processor_of, changes):
    source = tiny_smolvlm2(tmp_path / "source", **changes)
    examples, data = examples_in(tmp_path / "data")
    model, inputs = load_model(source), SmolVLM2Inputs(processor_of(source))
    expected = train_reference(model, [inputs.supervised(example) for example in examples])

    ours = train(tmp_path / "run", "model=auto", f"model.pretrained={source}", f"data.train={data}")

    assert type(model) is transformers.SmolVLMForConditionalGeneration
    assert_same_history(ours, expected)
    assert_same_weights(load_model(tmp_path / "run/hf"), model)

    stops, greedy = [inputs.tokenizer.eos_token_id, *MORE_STOPS], []
    for prompt in map(inputs.prompt, examples):
        generated = model.generate(**prompt, max_new_tokens=8, do_sample=False, eos_token_id=stops)
        ids = generated[0, prompt["input_ids"].shape[1] :].tolist()
        greedy.append(as_ids(ids[:-1] if ids[-1] in stops else ids))
    trained = ("model=auto", f"model.pretrained={tmp_path / 'run'}", f"data.train={data}")
    config = make_config(tmp_path / "asked", *trained, "data.num_workers=0")
    assert [text for text, _ in answers(config)] == greedy


@pytest.mark.exhaustive
def test_a_lora_loads_in_peft_and_its_run_can_be_planned_and_generate(tmp_path):
    source, run = tiny_smolvlm2(tmp_path / "source"), tmp_path / "run"
    _, data = examples_in(tmp_path / "data")
    settings = ("model=auto", f"model.pretrained={source}", f"data.train={data}", "peft=lora")
    train(run, *settings)
    out = tmp_path / "adapter"
    exported = run_command("export", f"model.pretrained={run}", f"out={out}", "merge=false")

    assert "do_sample_frames=True" in exported.out
    merged = PeftModel.from_pretrained(load_model(source), out).merge_and_unload()
    assert_same_weights(load_model(run / "hf"), merged)
    assert not torch.equal(
        *(next(m.model.text_model.layers.parameters()) for m in (merged, load_model(source)))
    )
    clip = write_video(tmp_path / "clip.mp4", range(0, 3000, 100))
    for result in (
        run_command("plan", *settings),
        run_command("generate", f"model.pretrained={run}", f"video={clip}", "prompt=What?"),
    ):
        assert result.code == 0, result.err


@pytest.mark.parametrize(
    "budgets",
    [
        (),
        ("data.fps=3", "data.max_frames=21", "data.max_pixels=1024"),
        ("data.video_max_tokens=22",),
    ],
    ids=["published", "frames", "tokens"],
)
def test_the_exported_processor_matches_training_tokens_and_frames(tmp_path, processor_of, budgets):
    source = tiny_smolvlm2(tmp_path / "source")
    config = make_config(tmp_path, "model=auto", f"model.pretrained={source}", *budgets)
    encoder = SampleEncoder(config)
    write_assets(config, encoder.tokenizer, tmp_path / "assets")
    processor = processor_of(tmp_path / "assets")

    for count, fps in (1, 1), (10, 25), (77, 30), (49, 49), (700, 9.99), (3800, 1):
        conversation = chat((unread_video(8, 6, count, fps), "What happens?"), "Nothing")
        sample, clip = (
            encoder.encode(conversation),
            clip_inputs(torch.zeros(count, 3, 6, 8).byte(), fps),
        )
        text = processor.apply_chat_template(as_messages(conversation))
        assert sample.tokens.tolist() == processor(text=text, **clip)["input_ids"][0]
        frames = processor.video_processor.sample_frames(*clip["video_metadata"]).tolist()
        assert [transform.frames for transform in sample.transforms] == [(n,) for n in frames]
    tiles = processor(text="<image>", images=[Image.new("RGB", (90, 70))], return_tensors="pt")
    assert tiles["pixel_values"].shape[1] == len(encoder.rules.place_image((90, 70)).transforms)


@pytest.mark.parametrize("sampling", ["processor", "fill"])
def test_videos_lose_frames_to_fit_beside_their_text(tmp_path, sampling):
    source = tiny_smolvlm2(tmp_path / "source")
    settings = (f"model.pretrained={source}", f"data.video_sampling={sampling}")
    encoder = SampleEncoder(make_config(tmp_path, "model=auto", *settings, "data.seq_length=600"))
    video = unread_video(64, 48, frames=3000, fps=25)
    assert 550 < len(encoder.encode(chat((video, video, "Why? " * 20), "So"))) <= 600


def test_frames_are_counted_in_words():
    assert [*map(in_words, (1, 13, 40, 64, 100, 768, 1001, 2345))] == [
        *("one", "thirteen", "forty", "sixty-four", "one hundred", "seven hundred and sixty-eight"),
        *("one thousand and one", "two thousand, three hundred and forty-five"),
    ]


@pytest.mark.parametrize("preset", PARAMETERS)
def test_a_preset_has_the_published_size_here_and_in_transformers(tmp_path, preset):
    config = make_config(tmp_path, f"model={preset}", "model.pretrained=null")
    write_assets(config, load_tokenizer(config.model, config.data), tmp_path / "assets")
    with torch.device("meta"):
        hf_model = transformers.AutoModelForImageTextToText.from_config(
            transformers.AutoConfig.from_pretrained(tmp_path / "assets")
        )
        ours = NativeModel(config, ProcessGroups(), device=torch.device("meta"))

    assert type(hf_model) is transformers.SmolVLMForConditionalGeneration
    assert sum(map(math.prod, weight_shapes(config.model).values())) == PARAMETERS[preset]
    assert hf_model.num_parameters() == PARAMETERS[preset]
    assert sum(parameter.numel() for parameter in ours.parameters()) == PARAMETERS[preset]
    make_config(tmp_path, f"model={preset}", f"model.pretrained={tmp_path / 'assets'}")


@pytest.mark.network
@pytest.mark.exhaustive
def test_the_published_weights_have_transformers_loss(tmp_path, hub, processor_of):
    source = hub("HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    examples, data = discs(tmp_path, "red")
    history = train(
        tmp_path / "run",
        *("model=smolvlm2_256m", f"data.train={data}", "data.max_pixels=262144", "peft=lora"),
        *("trainer.max_steps=2", "optim.eps=1e-8"),
    )

    inputs = SmolVLM2Inputs(processor_of(tmp_path / "run/hf"))  # it makes one tile
    batch = [inputs.supervised(example) for example in examples]
    assert batch[0]["pixel_values"].shape[1] == 1
    with torch.no_grad():
        before, after = (
            mean_loss(load_model(f), batch).item() for f in (source, tmp_path / "run/hf")
        )
    assert history[0][0] == pytest.approx(before, rel=1e-4)
    assert after < history[1][0] < history[0][0]
