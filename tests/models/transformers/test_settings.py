"""Choosing the backend, the settings that it lacks, and how it encodes users' text and media."""

import json
import shutil

import numpy as np
import pytest
from transformers import AutoProcessor
from transformers.utils import is_torchvision_available
from transformers.video_utils import load_video

from nemo_vlm.cli.evaluate import baseline_config
from nemo_vlm.config.errors import UserError
from nemo_vlm.data.batching.packing import pack
from nemo_vlm.data.conversation import Box, Conversation, SampleError, Turn
from nemo_vlm.data.dataset import open_datasets
from nemo_vlm.data.encoding.encoder import open_encoder
from tests.support import plain_loop
from tests.support.config import make_config
from tests.support.records import write_lines, write_video
from tests.support.samples import noise, supervised_text, whole_text


def config_of(checkpoint, tmp_path, *settings):
    return make_config(tmp_path, "model=auto", f"model.pretrained={checkpoint}", *settings)


def test_auto_prefers_a_native_family(tiny, tmp_path):
    assert config_of(tiny("llava"), tmp_path).model.uses_transformers
    assert not config_of(tiny("idefics3"), tmp_path).model.uses_transformers
    assert config_of(
        tiny("idefics3"), tmp_path, "model.backend=transformers"
    ).model.uses_transformers


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("llava", "model.backend=native", "not supported natively"),
        ("llava", "strategy.pipeline_model_parallel_size=2 trainer.devices=2", "needs a native"),
        ("llava", "strategy.tensor_model_parallel_size=2 trainer.devices=2", "strategy.fsdp=true"),
        ("llava", "model.compile=true", "model.compile needs a native"),
        ("llava", "model.decoder.fp8=true", "fp8 needs a native"),
        ("llava", "model.decoder.hidden_dropout=0.1", "hidden_dropout needs a native"),
        ("llava", "model.decoder.recompute_granularity=selective", "Use full"),
        ("llava", "model.connector.recompute_granularity=full", "needs a native"),
        ("llava", "model.decoder.num_layers=1", "the checkpoint has"),
        ("llava", "model.do_image_splitting=false", "model.image_processor"),
        ("llava", "model.tokenizer=bytes", "model.tokenizer needs a native"),
        ("llava", "data.video_max_pixels=10000", "needs a native"),
        ("llava", "strategy.fsdp=true peft=lora model.quantize=nf4", "cannot shard quantized"),
        ("llava", "strategy.fsdp=true strategy.use_distributed_optimizer=true", "does nothing"),
        ("idefics3", "strategy.fsdp=true", "model.backend=transformers"),
        ("idefics3", "model.trust_remote_code=true", "does nothing in a native model"),
    ],
)
def test_a_setting_of_the_other_backend_is_an_error(model_type, settings, message, tiny, tmp_path):
    with pytest.raises(UserError, match=message):
        config_of(tiny(model_type), tmp_path, *settings.split())


@pytest.mark.parametrize(
    ("model_type", "setting", "message"),
    [
        ("llava", "data.max_pixels=1024", "image_processor has no setting"),
        ("llava", "+model.image_processor.crop_siez=3", "Did you mean crop_size"),
        ("llava", "+model.image_processor.size=abc", "image_processor rejects"),
        ("gemma3", "+model.image_processor.do_pan_and_scan=true", "always passes False"),
        ("florence2", "data.seq_length=4096", "Set data.seq_length=1024 or less"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_an_error(
    model_type, setting, message, tiny, tmp_path
):
    with pytest.raises(UserError, match=message):
        open_encoder(config_of(tiny(model_type), tmp_path, setting))


def chat(*texts):
    """Returns a conversation in which the user and the assistant take turns."""
    turns = (
        Turn("assistant" if i % 2 else "user", text if type(text) is tuple else (text,), i % 2 == 1)
        for i, text in enumerate(texts)
    )
    return Conversation(tuple(turns))


def test_a_sample_beyond_a_learned_position_table_is_a_bad_sample(tiny, tmp_path):
    encoder = open_encoder(config_of(tiny("florence2"), tmp_path))
    with pytest.raises(SampleError, match=r"more than data.seq_length=1024"):
        encoder.measure(chat((noise(40, 30), "Read it."), "xq zj " * 400))


@pytest.mark.parametrize("model_type", ["paligemma", "florence2"])
def test_without_a_template_each_answer_follows_the_prompt_of_inference(model_type, tiny, tmp_path):
    encoder = open_encoder(config_of(tiny(model_type), tmp_path))
    record = chat((noise(40, 30), "One?"), "Red.", "Two?", "Blue.")
    first, second = (record.sample(end) for end in encoder.samples_of(record))
    for conversation in first, second:
        sample, prompt = encoder.encode(conversation), encoder.prompt(conversation)
        assert sample.tokens[: sample.label_rows[0] + 1].tolist() == prompt.tokens.tolist()


def test_truncation_drops_only_the_images_that_do_not_fit(tiny, tmp_path):
    settings = "data.truncate=true", "data.seq_length=70"
    encoder = open_encoder(config_of(tiny("llava"), tmp_path, *settings))
    begins = (noise(40, 30), "One?"), "Red.", "zq " * 60, "Two."
    sample = encoder.encode(chat(*begins, (noise(64, 40), "Three?"), "Blue."))
    assert sample.tokens.tolist() == encoder.encode(chat(*begins)).tokens.tolist()
    assert len(sample.targets) and len(sample.vision_inputs) == 1


def test_boxes_need_a_notation(tiny, tmp_path):
    image = noise(40, 30)
    record = chat((image, "Where?"), (Box(image, (4, 3, 20, 15)),))
    with pytest.raises(SampleError, match=r"set data\.box_format"):
        open_encoder(config_of(tiny("llava"), tmp_path)).encode(record)
    encoder = open_encoder(config_of(tiny("llava"), tmp_path, "data.box_format=json"))
    assert "[100, 100, 500, 500]" in whole_text(encoder, encoder.encode(record))


def test_a_template_may_drop_a_space_before_an_image(tiny, tmp_path):
    """Those of Idefics and SmolVLM do."""
    (template := tmp_path / "template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
        "{% for part in m.content %}{{ part.text or '<image>' }}{% endfor %}<end_of_utterance>\n"
        "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    settings = "model.backend=transformers", f"data.chat_template={template}"
    encoder = open_encoder(config_of(tiny("idefics3"), tmp_path, *settings))
    sample = encoder.encode(chat((noise(40, 30), "One?"), "Red."))
    assert "user:<fake_token_around_image>" in whole_text(encoder, sample)


def test_a_typed_image_delimiter_stays_text(tiny, tmp_path):
    encoder = open_encoder(config_of(tiny("gemma3"), tmp_path))
    delimiter = encoder.tokenizer.vocabulary()["<end_of_image>"]
    sample = encoder.encode(chat((noise(40, 30), "a <end_of_image> b"), "Red."))
    assert (sample.tokens == delimiter).sum() == 1


@pytest.mark.skipif(is_torchvision_available(), reason="torchvision is installed")
def test_a_processor_that_needs_torchvision_names_the_extra(tiny, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    for file in tiny("llava").iterdir():
        (folder / file.name).write_bytes(file.read_bytes())
    settings = json.loads((folder / "processor_config.json").read_text())
    settings |= {
        "processor_class": "LlavaOnevisionProcessor",
        "video_processor": {"video_processor_type": "LlavaOnevisionVideoProcessor"},
    }
    (folder / "processor_config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match=r"needs torchvision.*\[torchvision\]"):
        open_encoder(config_of(folder, tmp_path))


@pytest.mark.parametrize("model_type", ["llava", "gemma3", "mllama"])
def test_control_tokens_stay_text_and_every_answer_is_supervised(model_type, tiny, tmp_path):
    encoder = open_encoder(config_of(tiny(model_type), tmp_path))
    end = encoder.tokenizer.template.end_of_turn
    typed = f"a {encoder.rules.image_token} and {end} b"

    def conversation(text):
        exchanges = [("user", (noise(40, 30), text)), ("assistant", (text,))] * 2
        return Conversation(tuple(Turn(role, parts, role != "user") for role, parts in exchanges))

    sample, plain = encoder.encode(conversation(typed)), encoder.encode(conversation("ab"))
    control = list(encoder.tokenizer.control_ids)
    assert np.isin(sample.tokens, control).sum() == np.isin(plain.tokens, control).sum()
    assert whole_text(encoder, sample).count(typed) == 4
    assert (
        "".join(supervised_text(encoder, sample)).replace(" ", "")
        == (typed + end).replace(" ", "") * 2
    )


@pytest.mark.slow
def test_the_export_has_the_runs_processor_settings(tiny, tmp_path):
    setting = "+model.image_processor.do_image_splitting=false"
    plain_loop.train("idefics3", tiny("idefics3"), tmp_path, setting, steps=1)
    assert AutoProcessor.from_pretrained(tiny("idefics3")).image_processor.do_image_splitting
    assert not AutoProcessor.from_pretrained(tmp_path / "run/hf").image_processor.do_image_splitting


@pytest.mark.torchvision
def test_a_video_file_gets_the_processors_frames_and_timestamps(tiny, tmp_path):
    write_video(tmp_path / "clip.mp4", range(0, 4000, 100))
    write_lines(tmp_path / "a.jsonl", [{"video": "clip.mp4", "question": "What?", "answer": "A."}])
    settings = "model.backend=transformers", f"data.train={tmp_path / 'a.jsonl'}"
    config = config_of(tiny("qwen3_vl"), tmp_path, *settings)
    encoder = open_encoder(config)
    conversation = open_datasets(config, encoder)[0][0]
    prompt = encoder.prompt(conversation)
    (media,) = encoder.with_media(pack([prompt], config.data)[0], [prompt]).media

    processor = AutoProcessor.from_pretrained(tiny("qwen3_vl"))
    text = prompt.vision_inputs[0].transform.text
    frames, metadata = load_video(str(tmp_path / "clip.mp4"), backend="pyav")
    expected = processor(
        text=[text],
        videos=[frames],
        video_metadata=[metadata],
        do_sample_frames=True,
        return_tensors="np",
    )
    assert prompt.tokens.tolist() == expected["input_ids"][0].tolist()
    np.testing.assert_allclose(
        media.arrays["pixel_values_videos"], expected["pixel_values_videos"], atol=1e-6
    )


def test_a_teacher_must_process_images_as_its_student_does(tiny, tmp_path):
    teacher = shutil.copytree(tiny("llava"), tmp_path / "teacher")
    settings = "objective=distill", f"objective.teacher={teacher}"
    config_of(tiny("llava"), tmp_path, *settings)
    stored = json.loads((file := teacher / "processor_config.json").read_text())
    stored["image_processor"]["image_mean"] = [0.1, 0.2, 0.3]
    file.write_text(json.dumps(stored))
    with pytest.raises(UserError, match=r"objective\.teacher: It cuts images"):
        config_of(tiny("llava"), tmp_path, *settings)


def test_only_a_baseline_of_the_same_architecture_gets_the_models_settings(tiny, tmp_path):
    settings = "+model.image_processor.do_normalize=false", "data.box_format=json"
    config = config_of(tiny("llava"), tmp_path, *settings)
    same = baseline_config(config, str(shutil.copytree(tiny("llava"), tmp_path / "copy")))
    other = baseline_config(config, str(tiny("gemma3")))
    assert (same.model.image_processor, same.data.box_format) == ({"do_normalize": False}, "json")
    assert (other.model.image_processor, other.data.box_format) == ({}, None)
