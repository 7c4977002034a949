"""Compiles the layers and the decoding kernels for an H100, down to machine code. None is run."""

import copy
import re
import subprocess
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._functorch import config as autograd_config
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import config as inductor_config
from torch._inductor import scheduler
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from triton.backends.compiler import GPUTarget

from nemo_vlm.data.batching.pack import Boundaries
from nemo_vlm.nn.attention.module import AttentionMetadata
from nemo_vlm.nn.decode_kernels import TritonDecodeStep
from nemo_vlm.nn.gated_delta_net.delta_rule import Tokens
from nemo_vlm.nn.kv_cache import TABLE, KVCache
from nemo_vlm.nn.layer import Layer
from nemo_vlm.nn.lora import is_adapter
from nemo_vlm.nn.rotary import Rotation
from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.nn.weights import sharded_parameters
from nemo_vlm.resolve import load_config
from tests.cuda.fake.h100 import DEVICE, H100, fake_tensors, in_a_fork

ROWS = 8192
ADA_SHARED_MEMORY = 99 * 1024  # the least of any GPU that runs the decoding kernels


def target_an_h100():
    target = GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
    )


def spilled_bytes(kernel, folder):
    """Returns how many bytes each thread spills from registers to its stack."""
    (file := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    usage = subprocess.run([tool, "-res-usage", file], capture_output=True, text=True, check=True)
    return int(re.search(r"STACK:(\d+)", usage.stdout)[1])


def generate_only(folder):
    """Makes Inductor build each graph's kernels, but run the uncompiled graph."""
    sources, spills = [], {}
    CudaInterface.is_bf16_supported = staticmethod(lambda *_, **__: True)
    properties = staticmethod(lambda *_: H100)
    CudaInterface.get_device_properties = CudaInterface.Worker.get_device_properties = properties
    scheduler.has_triton, triton_helpers.set_driver_to_gpu = lambda: True, lambda: None
    inductor_config.force_disable_caches, inductor_config.compile_threads = True, 1
    for name in "shape_padding", "joint_graph_constant_folding", "use_static_cuda_launcher":
        setattr(inductor_config, name, False)  # each needs a GPU
    inductor_config.benchmark_kernel = True  # records the bytes that each kernel moves
    autograd_config.enable_autograd_cache, GraphLowering.save_output_code = False, sources.append

    def build(_, name, source, device_str="cuda"):
        tuner = getattr(PyCodeCache.load(source), name)
        spills[name] = spilled_bytes(tuner._precompile_config(tuner.configs[0]).kernel, folder)

    def inner_compile(graph, inputs, **named):
        runner = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
        compile_fx_inner(graph, inputs, **named)
        return make_boxed_func(runner)

    def backend(graph, inputs, options):
        return compile_fx(graph, inputs, inner_compile=inner_compile, config_patches=options)

    AsyncCompile.triton, torch.compile = build, partial(torch.compile, backend=backend)
    return sources, spills


def compile_layer(folder, model, part, settings):
    """Returns the Triton launches of each graph, and each kernel's spilled bytes."""
    target_an_h100()
    sources, spills = generate_only(folder)
    config = load_config([f"model={model}", "model.pretrained=null", *settings.split()], "plan")
    setup = ModelSetup(dtype=torch.bfloat16, device=DEVICE, use_compile=True).for_part(part, config)
    stack = config.model.stacks[part]
    with fake_tensors():
        with DEVICE:
            layer = Layer(stack, 0, setup)
        for sharded in sharded_parameters(layer, ""):
            weight = sharded.parameter
            if weight.requires_grad_(not config.peft or is_adapter(sharded)).requires_grad:
                weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
        angles = torch.zeros(ROWS, stack.layers[0].mixer.stack.head_size // 2, device=DEVICE)
        hidden = torch.zeros(ROWS, stack.hidden_size, **setup.factory, requires_grad=True)
        extra_embedding = stack.layers[0].feed_forward.extra_embedding()
        width = extra_embedding.width if extra_embedding else 0
        metadata = AttentionMetadata(
            Boundaries.of([ROWS // 8] * 8),
            Rotation.of(angles, angles[0]),
            causal=part == "decoder",
            layer_input=hidden.new_zeros(ROWS, width) if width else None,
        )
        layer(hidden, metadata).backward(hidden.detach())
    return [launches_in(source) for source in sources], spills


def launches_in(source):
    """Returns the name of each Triton kernel that a graph launches, and the MB that it moves."""
    sizes = dict(re.findall(r"'kernel_name': '(\w+)'.*?'kernel_num_gb': ([\d.e-]+)", source))
    names = re.findall(r"^ +(triton_\w+)\.run\(", source.partition("def call(self")[2], re.M)
    return [(name, round(float(sizes[name]) * 1e3)) for name in names]


@pytest.mark.parametrize(
    ("model", "part", "settings", "most_mb"),
    [
        pytest.param("qwen3_vl_2b", "vision", "", 1100, marks=pytest.mark.exhaustive),
        ("qwen3_vl_2b", "decoder", "", 1900),
        pytest.param("qwen3_vl_2b", "decoder", "peft=lora", 1800, marks=pytest.mark.exhaustive),
        ("qwen3_vl_2b", "vision", "model.vision.fp8=true", 2200),
        pytest.param("qwen3_5_35b_a3b", "decoder", "", 4200, marks=pytest.mark.exhaustive),
        pytest.param("gemma4_e2b", "decoder", "", 2250, marks=pytest.mark.exhaustive),
    ],
)
def test_a_layer_compiles_to_fused_forward_and_backward(tmp_path, model, part, settings, most_mb):
    """The bounds are a little over what the kernels move now, so a lost fusion breaks them."""
    launches, spills = in_a_fork(compile_layer, tmp_path, model, part, settings)
    *roundings, forward, backward = launches
    assert len(roundings) == 4 * ("fp8" in settings)  # once a step, for each shape of weight
    assert 0 < sum(mb for _, mb in forward + backward) <= most_mb, launches
    assert not any(spills.values())


def compile_decoding(folder, dtype, heads, kv_heads, size):
    """Returns each kernel's shared memory, its spilled bytes, and whether it loads in vectors."""
    target_an_h100()
    kernels, run = {}, triton.JITFunction.run

    def build(function, *arguments, grid, warmup, **named):
        kernels[function.__name__] = run(function, *arguments, grid=grid, warmup=True, **named)

    triton.JITFunction.run, cache = build, KVCache()
    index, query, key = (
        torch.zeros(shape, dtype=kind)
        for shape, kind in (
            (2, torch.int64),
            ((2, heads, size), dtype),
            ((2, kv_heads, size), dtype),
        )
    )
    cache.addresses = dict.fromkeys([TABLE, (0, "key"), (0, "value"), "state"], index)
    step = TritonDecodeStep(cache, index, index, index)
    step.attend(0, query, key, key, None, None)
    if size == 128:
        step.delta_rule("state", Tokens(key, key, query, query[..., 0].float(), query[..., 0]))
    return {
        name: (
            kernel.metadata.shared,
            spilled_bytes(kernel, folder),
            bool(re.search(r"ld\.global\S*\.v4|cp\.async\.cg", kernel.asm["ptx"])),
        )
        for name, kernel in kernels.items()
    }


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "size"),
    [
        (torch.bfloat16, 16, 8, 128),
        (torch.float16, 9, 3, 64),
        (torch.bfloat16, 16, 2, 256),
        (torch.bfloat16, 8, 1, 512),
    ],
)
def test_the_decoding_kernels_fit_a_gpu(tmp_path, dtype, heads, kv_heads, size):
    kernels = in_a_fork(compile_decoding, tmp_path, dtype, heads, kv_heads, size)
    assert len(kernels) == 2 + (size == 128)
    for name, (shared, spilled, has_vectors) in kernels.items():
        assert shared <= ADA_SHARED_MEMORY and not spilled and has_vectors, (name, kernels)
