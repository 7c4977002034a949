"""Tests the example token mixer, and through it what every custom layer can rely on."""

import json
import pickle
import pickletools
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.flop_counter import FlopCounterMode

from examples.short_conv import INPUTS, ShortConvSpec
from nemo_vlm.checkpoint.hf.weights import open_source
from nemo_vlm.checkpoint.pretrained.sources import locate
from nemo_vlm.config.errors import UserError
from nemo_vlm.config.files import read_config, write_config
from nemo_vlm.config.layers import FeedForwardSpec, LayerInput, MemoryUsage, MixerSpec, Weight
from nemo_vlm.data.batching.pack import Boundaries
from nemo_vlm.data.batching.packing import shares_prefixes
from nemo_vlm.data.dataset import open_datasets
from nemo_vlm.data.encoding.encoder import SampleEncoder
from nemo_vlm.models.native.decoder import Decoder
from nemo_vlm.models.native.decoding import Decoding
from nemo_vlm.models.native.model import NativeModel
from nemo_vlm.nn.attention.module import AttentionMetadata
from nemo_vlm.nn.kv_cache import Prefill
from nemo_vlm.nn.layer import Layer, _build_sublayer
from nemo_vlm.nn.mlp.spec import MLPSpec
from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.parallel.groups import ProcessGroups
from nemo_vlm.planning.flops import FlopCounter
from nemo_vlm.planning.layers import ActivationSizer
from nemo_vlm.planning.scale_down import scaled_down
from nemo_vlm.planning.shapes import adapter_shapes, weight_shapes
from nemo_vlm.planning.stages import plan_stages
from tests.support.commands import read_metrics, run_command
from tests.support.config import make_config
from tests.support.layouts import assert_like_one_process, layout, traced
from tests.support.reference import read_tensors

pytestmark = pytest.mark.slow

TARGET = "model.decoder.mixer._target_=examples.short_conv.ShortConvSpec"
MIXED = (
    *(TARGET, "model.decoder.mixer.layers=[0,2]", "model.decoder.num_layers=3"),
    "trainer.val_generate_samples=0",
)


@dataclass(frozen=True, eq=False)
class CustomWidth(FeedForwardSpec):
    """A user-defined feed-forward: the MLP with a different width."""

    width: int

    @property
    def mlp(self):
        return MLPSpec(stack=replace(self.stack, ffn_hidden_size=self.width))

    def build(self, setup):
        return self.mlp.build(setup)

    def weights(self):
        return self.mlp.weights()

    def activations(self, sizes, pack):
        return self.mlp.activations(sizes, pack)

    def scaled_down(self):
        return {"width": 8}


class Misdescribed(ShortConvSpec):
    def weights(self):
        return super().weights() | {"conv.weight": Weight((1, 1))}


def custom_width(part, width, layers):
    settings = {"_target_": f"{__name__}.CustomWidth", "width": width, "layers": layers}
    return [f"model.{part}.feed_forward.{key}={value}" for key, value in settings.items()]


@pytest.mark.exhaustive
def test_tensor_and_pipeline_parallel_gradients_match_one_process(tmp_path):
    settings = "tp=2 sp pp=2 decoder=[1,2] trainer.max_steps=2 optim.eps=1e-4"
    settings += " data.global_batch_size=6 model.decoder.recompute_granularity=full"
    assert_like_one_process(make_config(tmp_path, *MIXED, *layout(settings)))


def unsharded(folder):
    """Returns the unsharded tensors that a traced run's ranks wrote for one stage."""
    blocks = [block for file in folder.iterdir() for block in pickle.loads(file.read_bytes())[1]]
    tensors = {block.name: torch.zeros(block.shape) for block in blocks}
    for block in blocks:
        tensors[block.name][block.region] = torch.from_numpy(block.data)
    return tensors


def as_lfm2(tensors):
    names = {"attention_norm": "operator_norm", "mlp_norm": "ffn_norm"}
    names |= {f"mlp.{a}": f"feed_forward.w{b}" for b, a in enumerate(("gate", "down", "up"), 1)}
    names |= {f"attention.{name}": f"self_attn.{name}_proj" for name in "qkv"}
    names |= {f"attention.{name}_norm": f"self_attn.{name}_layernorm" for name in "qk"}
    names |= {"attention.o": "self_attn.out_proj", "attention.out": "conv.out_proj"}
    converted = {
        "model.embed_tokens.weight": tensors["decoder.embedding.weight"],
        "model.embedding_norm.weight": tensors["decoder.final_norm.weight"],
        "lm_head.weight": tensors["decoder.output.weight"],
    }
    for index in range(3):
        native_name, layer = f"decoder.layers.{index}.{{}}.weight".format, f"model.layers.{index}"
        converted |= {
            f"{layer}.{b}.weight": tensors[native_name(a)]
            for a, b in names.items()
            if native_name(a) in tensors
        }
        if index != 1:
            inputs = [tensors[native_name(f"attention.{name}")] for name in INPUTS]
            converted[f"{layer}.conv.in_proj.weight"] = torch.cat(inputs)
            converted[f"{layer}.conv.conv.weight"] = tensors[native_name("attention.conv")][:, None]
    return converted


def test_packed_parallel_gradients_match_transformers_lfm2(tmp_path):
    data = tmp_path / "text.jsonl"
    texts = {"Why?": "Because.", "Say no.": "no", "One and one?": "They make two."}
    data.write_text(
        "".join(json.dumps({"question": q, "answer": a}) + "\n" for q, a in texts.items())
    )
    decoder = (
        "activation=swiglu normalization=RMSNorm bias=false qk_layernorm=true mixer.kernel_size=4"
    )
    config = make_config(
        tmp_path,
        *MIXED,
        *(f"model.decoder.{setting}" for setting in decoder.split()),
        *layout(f"tp=2 pp=2 decoder=[1,2] data.train={data} trainer.max_steps=1 optim.lr=0"),
    )
    folder = traced(config, tmp_path / "traced")
    reference = transformers.Lfm2ForCausalLM(
        transformers.Lfm2Config(
            **{"vocab_size": 320, "hidden_size": 64, "intermediate_size": 256},
            **{"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 4},
            **{"block_auto_adjust_ff_dim": False, "tie_word_embeddings": False},
            layer_types=["conv", "full_attention", "conv"],
            rope_parameters={"rope_type": "default", "rope_theta": 10000.0},
            conv_L_cache=4,
            pad_token_id=None,
        )
    )
    reference.load_state_dict(as_lfm2(unsharded(folder / "weights")))
    encoder = SampleEncoder(config)
    dataset, _ = open_datasets(config, encoder)
    samples = [encoder.encode(dataset[index]) for index in range(len(texts))]
    logits = [reference(torch.tensor(s.tokens)[None]).logits[0, s.label_rows] for s in samples]
    targets = torch.cat([torch.tensor(sample.targets) for sample in samples])
    F.cross_entropy(torch.cat(logits), targets).backward()
    expected = {name: weight.grad for name, weight in reference.named_parameters()}
    torch.testing.assert_close(
        as_lfm2(unsharded(folder / "step-1")), expected, rtol=1e-4, atol=1e-6
    )


def test_planning_counts_the_mixer_without_importing_torch(tmp_path):
    def plan(*overrides):
        code = "import sys; sys.modules['torch'] = None; import nemo_vlm.cli.plan as p; p.main()"
        report = tmp_path / "plan.json"
        settings = [*overrides, "plan.gpus=2", f"report={report}", f"cache_dir={tmp_path}"]
        subprocess.run(
            [sys.executable, "-c", code, *settings], cwd=Path(__file__).parents[2], check=True
        )
        written = json.loads(report.read_text())
        return written["given"], {layout["context"] for layout in written["layouts"]}

    (plain, any_context), (mixed, context) = plan(*MIXED[2:]), plan(*MIXED)
    (before,), (after,) = plain["stages"], mixed["stages"]
    # Each of the two layers replaces four biases with three convolution taps, at two bytes each.
    assert (after["weights_gb"] - before["weights_gb"]) * 1e9 == pytest.approx(2 * (3 - 4) * 64 * 2)
    assert after["decoder_gb"] > before["decoder_gb"] and mixed["step_s"] < plain["step_s"]
    assert (any_context, context) == ({1, 2}, {1})


def test_declared_flops_and_saved_bytes_match_measurements(tmp_path):
    config = make_config(tmp_path, *MIXED)
    spec = config.model.decoder.layers[0].mixer
    module, saved = spec.build(ModelSetup()), {}

    def note(tensor):
        if tensor.is_floating_point() and len(tensor) == 50:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with (
        torch.autograd.graph.saved_tensors_hooks(note, lambda t: t),
        FlopCounterMode(display=False) as flops,
    ):
        module(torch.ones(50, 64, requires_grad=True), AttentionMetadata(Boundaries.of([20, 30])))
    assert spec.activations(ActivationSizer(config, "decoder", "cpu"), LayerInput(50)).kept == sum(
        saved.values()
    )
    elementwise = 50 * 2 * 64 * 3  # the convolution, which torch does not count in this form
    mlp = FlopCounter(config.model).last_mlp(50)
    assert (
        FlopCounter(config.model).decoder_layer(50, 0)
        == flops.get_total_flops() + elementwise + mlp
    )


def test_every_stack_can_mix_layer_types_with_lora(tmp_path):
    kinds = [s for part in ("vision", "connector", "decoder") for s in custom_width(part, 10, [1])]
    config = make_config(tmp_path, *MIXED, *kinds, "peft=lora", "peft.parts=[vision,decoder]")
    shapes = weight_shapes(config.model) | adapter_shapes(config.model, config.peft)
    assert {
        shard.name: shard.shape for shard in NativeModel(config, ProcessGroups()).shards()
    } == shapes
    widths = [shapes[f"decoder.layers.{index}.mlp.up.weight"][0] for index in range(3)]
    assert widths == [256, 10, 256] and "decoder.layers.2.attention.out.lora_a" in shapes
    assert weight_shapes(scaled_down(config).model)["vision.layers.1.mlp.up.bias"] == (8,)
    assert not shares_prefixes(config, training=False)


def test_stages_are_balanced_by_per_layer_cost(tmp_path):
    pipeline = [*layout("pp=2"), "model.decoder.num_layers=6"]
    for heavy, counts in (0, [1, 5]), (5, [5, 1]):
        config = make_config(tmp_path, *pipeline, *custom_width("decoder", 5000, [heavy]))
        assert [len(chunk.decoder) for chunk in plan_stages(config)] == counts


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("model.decoder.mixer._target_=null", "has no _target_"),
        ("model.decoder.mixer._target_=no.Such", "cannot be imported"),
        ("model.decoder.mixer._target_=pathlib.Path", "must be a subclass of MixerSpec"),
        ("model.decoder.mixer.kernel_sise=2", "Did you mean model.decoder.mixer.kernel_size?"),
        ("model.decoder.mixer.kernel_size=wide", "kernel_size must be a whole number"),
        ("model.decoder.mixer.kernel_size=0", "must be above 0"),
        ("model.decoder.mixer.layers=[3]", "layers from 0 to 2"),
        ("trainer.val_generate_samples=1", "Set trainer.val_generate_samples=0"),
        ("trainer.devices=2 strategy.context_parallel_size=2", "not support context parallelism"),
    ],
)
def test_config_errors_name_the_cause(tmp_path, overrides, expected):
    with pytest.raises(UserError, match=expected.replace("?", r"\?")):
        make_config(tmp_path, *MIXED, *overrides.split())


def test_a_layer_rejects_wrong_weights_and_unsupported_generation(tmp_path):
    decoder = make_config(tmp_path, *MIXED).model.decoder
    with pytest.raises(UserError, match="cannot generate"):
        Layer(decoder, 0, ModelSetup())(
            torch.ones(2, 64),
            AttentionMetadata(Boundaries.of([2]), cache=Prefill.for_dummy_pack("cpu")),
        )
    with pytest.raises(UserError, match=r"lists \[\('conv.weight', \(1, 1\)\)\]"):
        Layer(replace(decoder, mixer={"_target_": f"{__name__}.Misdescribed"}), 0, ModelSetup())


@pytest.mark.exhaustive
def test_a_model_with_a_custom_mixer_resumes_and_exports_in_native_format(tmp_path):
    sizes = "hidden_size=32 ffn_hidden_size=32 num_attention_heads=2 num_layers=1"
    small = [f"model.{part}.{size}" for part in ("vision", "decoder") for size in sizes.split()]
    run = [
        *("model=smolvlm_256m", "model.pretrained=null", "model.decoder.num_query_groups=1"),
        *(*small, "model.decoder.vocab_size=320", "model.vision.image_size=64", TARGET),
        *("data.max_pixels=4096", "data.global_batch_size=2", "data.max_samples=8"),
        *("trainer.val_generate_samples=0", "logger=none", f"run_dir={tmp_path / 'run'}"),
    ]
    for steps in 1, 2:
        result = run_command("train", *run, f"trainer.max_steps={steps}")
        assert result.code == 0, result.err
    assert [row["step"] for row in read_metrics(tmp_path / "run") if "train/loss" in row] == [1, 2]
    assert "nemo-vlm's own form" in result.out + result.err
    assert "decoder.layers.0.attention.conv.weight" in read_tensors(tmp_path / "run/hf")

    # Neither the export nor the checkpoint imports the class unless the user names it.
    for source in tmp_path / "run/hf", tmp_path / "run":
        further = ["model=auto", f"model.pretrained={source}", "trainer.val_generate_samples=0"]
        with pytest.raises(UserError, match=r"name it with model\.decoder\.mixer\._target_="):
            make_config(tmp_path / "next", *further)
        model = make_config(tmp_path / "next", *further, TARGET).model
        assert open_source(model, locate(str(source)), ["decoder"]).shapes == weight_shapes(model)
    with pytest.raises(UserError, match="which this model does not have"):
        open_source(make_config(tmp_path / "next").model, locate(str(source)), ["vision"])


def test_a_saved_config_is_read_without_importing_its_class(tmp_path):
    config = make_config(tmp_path)
    decoder = replace(config.model.decoder, mixer={"_target_": "no.Such", "layers": [0]})
    config = replace(config, model=replace(config.model, decoder=decoder))
    write_config(config, tmp_path / "config.yaml")
    assert read_config(tmp_path / "config.yaml") == config


class PlainLinear(FeedForwardSpec):
    def build(self, setup):
        return torch.nn.Linear(64, 64, bias=False)

    def weights(self):
        return {"weight": Weight((64, 64))}

    def activations(self, sizes, pack):
        return MemoryUsage()


class PlainMixer(PlainLinear, MixerSpec):
    pass


def test_sequence_parallelism_rejects_a_mixer_that_gathers_no_rows(tmp_path):
    decoder = make_config(tmp_path).model.decoder
    stack = replace(decoder, mixer={"_target_": f"{__name__}.PlainMixer"})
    setup = ModelSetup(ProcessGroups(sequence_parallel=True))
    assert _build_sublayer(PlainLinear(stack=stack), setup, 0, "feed_forward").in_features == 64
    with pytest.raises(UserError, match="sequence_parallel=false"):
        _build_sublayer(stack.layers[0].mixer, setup, 0, "mixer")


def test_plain_torch_modules_use_the_run_seed_on_every_rank(tmp_path):
    def drawn(seed):
        target = f"model.decoder.feed_forward._target_={__name__}.PlainLinear"
        shards = NativeModel(
            make_config(tmp_path, target, f"seed={seed}"), ProcessGroups()
        ).shards()
        torch.rand(1)  # each rank's generator is in a different state
        return [shard.data for shard in shards if shard.name.endswith(".mlp.weight")]

    first, again, other = drawn(0), drawn(0), drawn(1)
    assert all(map(torch.equal, first, again))
    assert not first[0].equal(first[1]) and not first[0].equal(other[0])


def test_a_config_is_unpickled_without_its_class(tmp_path):
    """On a GPU, `nemo_vlm.train` sends it to ranks that do not yet have a notebook's classes."""
    config = make_config(tmp_path, *custom_width("decoder", 8, [0]))
    pickled = pickle.dumps(config)
    assert "CustomWidth" not in [argument for _, argument, _ in pickletools.genops(pickled)]
    assert pickle.loads(pickled).model.decoder.layers[0].feed_forward.width == 8


def test_only_built_in_layers_are_captured_in_a_cuda_graph(tmp_path):
    def captures(config):
        setup = ModelSetup(use_compile=True)
        decoding = Decoding(setup, Decoder(config.model.decoder, setup, *plan_stages(config)))
        decoding.cache.has_addresses = True  # as it has on a GPU
        return decoding.captures

    assert captures(make_config(tmp_path)) and not captures(make_config(tmp_path, *MIXED))
