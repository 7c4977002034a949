"""DINOv2, CLIP, ViT and SigLIP 2 as the vision encoder of a composed model."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from nemo_vlm.checkpoint.hf.load import load_weights, open_pretrained
from nemo_vlm.config.errors import UserError
from nemo_vlm.config.files import to_yaml
from nemo_vlm.data.batching.pixels import read_pictures
from nemo_vlm.data.media.files import MediaFiles
from nemo_vlm.models.native.vision.encoder import VisionEncoder
from nemo_vlm.models.registry import media_rules
from nemo_vlm.nn.float16 import Float16Module
from nemo_vlm.nn.weights import sharded_parameters
from nemo_vlm.planning.flops import FlopCounter
from tests.planning.test_flops import count_flops
from tests.support.config import make_config
from tests.support.encoders import ENCODERS, reference_encoder, tiny_encoder
from tests.support.layouts import assert_like_one_process, layout, model_and_data
from tests.support.published import edit_json
from tests.support.reference import train

SIZES = (140, 84), (31, 97), (20, 20), (400, 9)


def composed(tmp_path, folder, *overrides):
    return make_config(tmp_path, "model=composed", f"model.vision.pretrained={folder}", *overrides)


def images_in(folder):
    random = np.random.default_rng(0)
    for number, (width, height) in enumerate(SIZES):
        pixels = random.integers(0, 256, (height, width, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return [folder / f"{number}.png" for number in range(len(SIZES))]


def loaded_encoder(config):
    encoder = VisionEncoder(config.model.vision)
    shards = [s for p in sharded_parameters(encoder, "vision") for s in p.shards()]
    load_weights(config.model, open_pretrained(config.model), shards)
    return encoder


def our_features(encoder, config, files):
    """Resizes the images as training does, and encodes them as one pack."""
    vision, rules = config.model.vision, media_rules(config.model, config.data)
    patches, grids, side = [], [], vision.patch_size
    for file in files:
        image = MediaFiles(config.data).image(str(file), "/")
        (transform,) = rules.place_image((image.width, image.height)).transforms
        (picture,) = read_pictures(image, [transform], vision)
        squares = torch.tensor(np.array(picture)).unfold(0, side, side).unfold(1, side, side)
        patches.append(squares.flatten(2).flatten(0, 1))
        grids.append(transform.grid)
    return encoder(torch.cat(patches), np.array(grids)).features


def reference_features(model, processor, files, vision, layer=None, **options):
    features = []
    for file in files:
        inputs = processor(Image.open(file), return_tensors="pt")
        output = model(**inputs, output_hidden_states=True, **options)
        hidden = (output.last_hidden_state if layer is None else output.hidden_states[layer])[0]
        if "pixel_attention_mask" in inputs:
            hidden = hidden[inputs["pixel_attention_mask"][0].bool()]
        features.append(hidden[vision.prefix_tokens :])
    return torch.cat(features)


def reference_of(name):
    model_class, _, processor_kind, _ = ENCODERS[name]
    return reference_encoder(tiny_encoder(name), model_class, processor_kind)


def gradients_by_our_names(reference, name, config, folder):
    """Saves transformers' gradients in place of its weights, and loads them as weights."""
    shutil.copytree(tiny_encoder(name), folder)
    whole = getattr(transformers, ENCODERS[name][0]).from_pretrained(folder)
    tower = getattr(whole, "vision_model", whole.base_model)
    for target, source in zip(tower.parameters(), reference.parameters(), strict=True):
        target.data = torch.zeros_like(target) if source.grad is None else source.grad.float()
    whole.save_pretrained(folder)
    return dict(loaded_encoder(composed(folder, folder)).named_parameters())


@pytest.mark.parametrize("name", ENCODERS)
def test_features_and_gradients_equal_transformers(tmp_path, name):
    config, files = composed(tmp_path, tiny_encoder(name)), images_in(tmp_path)
    encoder, (reference, processor) = loaded_encoder(config), reference_of(name)
    features = our_features(encoder, config, files)
    expected = reference_features(reference, processor, files, config.model.vision)
    torch.testing.assert_close(features, expected, rtol=1e-4, atol=2e-5)

    direction = torch.randn(features.shape, generator=torch.Generator().manual_seed(0))
    for output in (features, expected):
        (output * direction).mean().backward()
    gradients = gradients_by_our_names(reference, name, config, tmp_path / "gradients")
    for key, parameter in encoder.named_parameters():
        torch.testing.assert_close(parameter.grad, gradients[key].data, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", ["dinov2_registers", "clip", "naflex"])
def test_bf16_is_as_close_to_fp32_as_transformers_bf16(tmp_path, name):
    config, files = composed(tmp_path, tiny_encoder(name)), images_in(tmp_path)
    vision, (reference, processor) = config.model.vision, reference_of(name)
    exact, half = loaded_encoder(config), Float16Module(loaded_encoder(config), "bf16")
    expected = our_features(exact, config, files)
    ours = our_features(half, config, files)
    theirs = reference_features(reference.bfloat16(), processor, files, vision).float()
    direction = torch.randn(ours.shape, generator=torch.Generator().manual_seed(0))
    for output in (expected, ours, theirs):
        (output * direction).mean().backward()
    their_gradients = gradients_by_our_names(reference, name, config, tmp_path / "gradients")

    def joined(tensors):
        return torch.cat([tensor.float().flatten() for tensor in tensors])

    gradient = joined(p.grad for p in exact.parameters())
    our_error = (joined(p.grad for p in half.parameters()) - gradient).norm()
    assert 0 < our_error < 1.5 * (joined(their_gradients.values()) - gradient).norm()
    assert 0 < (ours - expected).norm() < 1.5 * (theirs - expected).norm()


@pytest.mark.parametrize("name", ["clip", "vit", "siglip2", "dinov2_registers"])
def test_another_image_size_interpolates_positions_as_transformers_does(tmp_path, name):
    stretched = "model.vision.image_size=72", "model.vision.center_crop=0"
    config, files = composed(tmp_path, tiny_encoder(name), *stretched), images_in(tmp_path)
    reference, processor = reference_of(name)
    processor.size, processor.do_center_crop = {"height": 72, "width": 72}, False
    options = {} if "dinov2" in name else {"interpolate_pos_encoding": True}
    expected = reference_features(reference, processor, files, config.model.vision, **options)
    features = our_features(loaded_encoder(config), config, files)
    torch.testing.assert_close(features, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("name", ["clip", "dinov2", "siglip2"])
def test_the_connector_can_read_the_penultimate_layer(tmp_path, name):
    earlier = "model.vision.num_layers=3", "model.vision.final_norm=false"
    config, files = composed(tmp_path, tiny_encoder(name), *earlier), images_in(tmp_path)
    expected = reference_features(*reference_of(name), files, config.model.vision, layer=-2)
    features = our_features(loaded_encoder(config), config, files)
    torch.testing.assert_close(features, expected, rtol=1e-4, atol=2e-5)
    with pytest.raises(UserError, match=r"num_layers is 5, but the checkpoint has 4"):
        composed(tmp_path, tiny_encoder(name), "model.vision.num_layers=5")


def test_the_plan_counts_the_flops_of_class_and_register_tokens(tmp_path):
    name = "dinov2_registers"
    model, (reference, _) = composed(tmp_path, tiny_encoder(name)).model, reference_of(name)
    reference.set_attn_implementation("eager")
    counted = count_flops(reference, pixel_values=torch.zeros(2, 3, 32, 32))
    assert FlopCounter(model).vision((2, 4, 4)) == counted


def test_a_very_thin_image_is_not_enlarged_without_bound(tmp_path):
    config = composed(tmp_path, tiny_encoder("dinov2"))
    (transform,) = media_rules(config.model, config.data).place_image((100_000, 1)).transforms
    assert transform.sizes == ((37 * 200, 37),) and transform.grid == (1, 4, 4)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"model_type": "resnet"}, "cannot be model.vision.pretrained. Name DINOv2"),
        ("config.json", {"drop_path_rate": 0.1}, "drop_path_rate=0.1"),
        ("config.json", {"image_size": [56, 28]}, "image_size"),
        ("preprocessor_config.json", {"crop_size": {"width": 16}}, "equal height and width"),
        ("preprocessor_config.json", {"size": {"shortest_edge": 16}}, "shortest_edge of 32"),
    ],
)
def test_an_unsupported_encoder_is_an_error_that_names_the_cause(tmp_path, file, changes, message):
    folder = shutil.copytree(tiny_encoder("dinov2"), tmp_path / "encoder")
    edit_json(folder / file, **changes)
    with pytest.raises(UserError, match=message):
        composed(tmp_path, folder)


def test_a_run_from_before_bicubic_positions_keeps_its_interpolation(tmp_path):
    larger = "model.vision.image_size=64", f"run_dir={tmp_path}/run"
    config = composed(tmp_path, tiny_encoder("siglip2"), *larger)
    assert config.model.vision.position_interpolation == "bicubic"
    (tmp_path / "run/checkpoints/step-1").mkdir(parents=True)
    stored = to_yaml(config).replace("    position_interpolation: bicubic\n", "")
    (tmp_path / "run/config.yaml").write_text(stored)
    resumed = composed(tmp_path, tiny_encoder("siglip2"), *larger)
    assert resumed.model.vision.position_interpolation == "bilinear_aligned"


def with_encoder(name):
    """Returns the overrides of the layout tests' Perceiver model and data, with this encoder."""
    shared = [o for o in model_and_data("perceiver") if not o.startswith("model.vision.pretrained")]
    return *shared, f"model.vision.pretrained={tiny_encoder(name)}"


LORA = "peft=lora peft.rank=3 peft.parts=[vision,connector,decoder]"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("dinov2_registers", "tp=2 sp pp=2 vision=[1,3] decoder=[0,4]"),
        ("dinov2_registers", "cp=3"),
        ("dinov2", "tp=2 model.vision.recompute_granularity=full"),
        ("clip", "tp=2 sp cp=2"),
        ("clip", "dp=2 zero"),
        ("vit", f"pp=2 vision=[2,2] decoder=[0,4] {LORA}"),
        ("naflex", "cp=2"),
    ],
)
@pytest.mark.exhaustive
def test_a_layout_agrees_with_one_process(tmp_path, name, settings):
    assert_like_one_process(make_config(tmp_path, *with_encoder(name), *layout(settings)))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_frozen_encoder_has_the_same_losses_from_the_feature_cache(tmp_path):
    frozen = *with_encoder("dinov2_registers"), "model.freeze=[vision]", "trainer.max_steps=6"
    options = list({override.partition("=")[0]: override for override in frozen}.values())
    cached = train(tmp_path / "cached", *options)
    assert any((tmp_path / "cached-cache/features").iterdir())
    plain = train(tmp_path / "plain", *options, "feature_cache.enabled=false")
    np.testing.assert_allclose(cached, plain, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("model_id", "model_class", "processor_kind"),
    [
        ("facebook/dinov2-small", "Dinov2Model", "Bit"),
        ("facebook/dinov2-with-registers-small", "Dinov2WithRegistersModel", "Bit"),
        ("google/vit-base-patch16-224", "ViTForImageClassification", "ViT"),
    ],
)
def test_published_weights_give_transformers_features(
    tmp_path, hub, model_id, model_class, processor_kind
):
    folder, files = hub(model_id), images_in(tmp_path)[:2]
    config = composed(tmp_path, model_id)
    reference = reference_encoder(folder, model_class, processor_kind)
    with torch.no_grad():
        features = our_features(loaded_encoder(config), config, files)
        expected = reference_features(*reference, files, config.model.vision)
    assert (features - expected).norm() < 1e-5 * expected.norm()
