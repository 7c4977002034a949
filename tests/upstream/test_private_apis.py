"""The inventory of the private APIs that the package patches or calls.

Each test names some, says why the package needs them, and checks the behaviour that the package
relies on against the library itself. When one fails after an upgrade, run `python -m
tests.upstream.test_private_apis` to see the files that use those names.
"""

import ast
import atexit
import inspect
import io
import multiprocessing.util
import pickletools
import re
import signal
import sys
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import nemo_vlm.parallel.device.backend  # noqa: F401  (adapts megatron-core to a CPU)

# isort: split
import lightning.pytorch as L
import PIL.Image
import PIL.PngImagePlugin
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.pytorch.demos.boring_classes import BoringModel
from megatron.core import distributed, optimizer, parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig

from nemo_vlm.parallel.device import cpu
from nemo_vlm.parallel.device.compat import NO_CUDA_GRAPHS, grads_for_norm
from tests.support.config import make_config
from tests.support.ranks import run_ranks
from tests.upstream.inventory import INVENTORY, is_entry_for, relies_on, users_of, uses, uses_in

pytestmark = pytest.mark.slow

# The inventory is complete.


def test_every_private_api_that_the_package_uses_is_listed():
    unlisted = {
        use: sorted(files)
        for use, files in uses().items()
        if not any(is_entry_for(entry, use) for entry in INVENTORY)
    }
    assert not unlisted, f"Use a public API, or add a test here with @relies_on: {unlisted}"


def test_everything_that_is_listed_is_still_used():
    assert [entry for entry in INVENTORY if not users_of(entry)] == []


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from torch._C import Node as N\nN", {"torch._C.Node"}),
        ("import torch\ntorch._dynamo.reset()", {"torch._dynamo.reset"}),
        ("import torch.nn as nn\nnn.Linear = None", {"torch.nn.Linear"}),
        ("import torch\nsetattr(torch.nn, 'Linear', None)", {"Linear"}),
        ("trainer._results.clear()", {"_results"}),
        ("getattr(tensor, '_version')", {"_version"}),
        ("vars(module)['FLAG'] = 1; module.__dict__.update(OTHER=2)", {"FLAG", "OTHER"}),
        ("trainer.fit_loop.__class__ = Ours", {"__class__"}),
        ("load(_extensions=[])", {"_extensions"}),
        ("import torch\nclass A(torch.nn.Linear):\n def _apply(self): ...", {"_apply"}),
        ("import torch\nclass A(torch.nn.Linear):\n def f(self): self._modules = 1", {"_modules"}),
        ("import torch\nclass A(torch.nn.Linear):\n def _own(self): other._own(torch.e)", set()),
    ],
)
def test_each_kind_of_use_is_detected(source, expected):
    namespace = {"__name__": "example"}
    if "\nclass " in source:
        exec(source, namespace)
    assert uses_in(source, namespace) == expected


# megatron-core


def on_ranks(tmp_path, function, ranks=1, split=None):
    """`function()` of each rank. They are data-parallel unless `split` says how else."""
    layout = [f"strategy.{split}_model_parallel_size={ranks}"] if split else []
    config = make_config(tmp_path, f"trainer.devices={ranks}", *layout)
    return run_ranks(config, lambda _: function())


def megatron_config(**settings):
    sizes = {"num_layers": 2, "hidden_size": 2, "num_attention_heads": 2}
    return TransformerConfig(**sizes, **NO_CUDA_GRAPHS, use_cpu_initialization=True, **settings)


def in_ddp(module, kind=distributed.DistributedDataParallel, config=None, **settings):
    settings = distributed.DistributedDataParallelConfig(grad_reduce_in_fp32=True, **settings)
    return kind(config or megatron_config(), settings, module)


def optimizer_of(wrapped, **settings):
    sharded = wrapped.ddp_config.use_distributed_optimizer
    config = optimizer.OptimizerConfig(lr=0.1, use_distributed_optimizer=sharded, **settings)
    with cpu.cuda_type_names():
        chained = optimizer.get_megatron_optimizer(config, [wrapped], use_gloo_process_groups=False)
    return chained.chained_optimizers[0]


def counting_layer(dtype=torch.float32):
    """Its weights are 0, 1, 2 and so on, and the gradient of its summed output is its input."""
    layer = torch.nn.Linear(200, 1, bias=False, dtype=dtype)
    layer.weight.data.copy_(torch.arange(200))
    return layer


@relies_on("megatron.core.tensor_parallel.random", "_get_cuda_rng_state", "_set_cuda_rng_state")
@relies_on("megatron.core.*", "torch")
def test_megatron_reaches_cuda_through_names_that_we_can_rebind():
    """On a CPU, its modules get a stand-in for `torch`, and its generators are the CPU's."""
    tracker = tensor_parallel.random.CudaRNGStatesTracker()
    with torch.random.fork_rng(devices=[]):
        tracker.add("own", 7)
        outside = torch.get_rng_state()
        with tracker.fork("own"):
            drawn = torch.rand(3)
        assert torch.equal(torch.get_rng_state(), outside)
    assert torch.equal(drawn, torch.rand(3, generator=torch.Generator().manual_seed(7)))


@relies_on("megatron.core.tensor_parallel.layers", "fused_weight_gradient_mlp_cuda", "HAVE_TE")
def test_a_linear_layer_accumulates_its_gradient_with_our_kernel(tmp_path):
    """Gradients go straight to DDP's buffer without Apex, and on a CPU without TE's CUDA dummy."""

    def check():
        layers, dummies = tensor_parallel.layers, []
        layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(
            wgrad_gemm_accum_fp32=lambda inputs, gradient, total: total.add_(gradient.T @ inputs)
        )
        layers.get_dummy_wgrad = lambda shape, *_, **__: dummies.append(shape)
        layer = layers.ColumnParallelLinear(
            2, 3, config=megatron_config(), init_method=torch.nn.init.ones_, bias=False
        )
        layer.gradient_accumulation_fusion = True
        layer.weight.main_grad, layer.weight.grad_added_to_main_grad = torch.zeros(3, 2), False
        for layers.HAVE_TE in (False, True):
            layer(torch.tensor([[1.0, 2.0]]))[0].sum().backward()
        return layer.weight.main_grad.tolist(), layer.weight.grad_added_to_main_grad, dummies

    assert on_ranks(tmp_path, check) == [([[2, 4]] * 3, True, [[3, 2]])]


@relies_on("megatron.core.transformer.moe.token_dispatcher", "maybe_move_tensor_to_cpu")
def test_the_dispatcher_converts_its_sizes_with_a_function_that_ignores_a_cpu():
    """An all-to-all does not accept tensors as its sizes, so on a CPU we convert them."""
    from megatron.core.transformer.moe import moe_utils, token_dispatcher

    assert torch.is_tensor(moe_utils.maybe_move_tensor_to_cpu(torch.ones(2), as_numpy=True))
    assert "maybe_move_tensor_to_cpu(" in inspect.getsource(token_dispatcher)


@relies_on(
    "megatron.core.pipeline_parallel.p2p_communication.P2PCommunicator", "_communicate_shapes"
)
def test_the_pipeline_receives_the_shape_that_the_communicator_names(tmp_path):
    """Every stage knows every shape, so we answer in place of an exchange that waits for a GPU."""
    from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

    def check():
        asked = []

        class Knowing(P2PCommunicator):
            def _communicate_shapes(self, _next, _prev, recv_prev, recv_next, /):
                asked.append((recv_prev, recv_next))
                return (3, 1, 2) if recv_prev else None, None

        config = megatron_config(
            pipeline_dtype=torch.float32,
            variable_seq_lengths=True,
            moe_token_dispatcher_type="alltoall",
            batch_p2p_comm=False,
        )
        communicator = Knowing(parallel_state.get_pipeline_model_parallel_group(), config)
        if dist.get_rank() == 0:
            return communicator.send_forward(torch.ones(3, 1, 2), False), asked
        return communicator.recv_forward((1, 1, 1), False).tolist(), asked

    sender, receiver = on_ranks(tmp_path, check, 2, "pipeline")
    assert sender == (None, [(False, False)]) and receiver == ([[[1, 1]]] * 3, [(True, False)])


@relies_on(
    "megatron.core.distributed.DistributedDataParallel",
    *("_make_backward_post_hook", "param_to_bucket_group", "force_all_reduce", "dp_cp_group"),
)
@relies_on("megatron.core.distributed.(bucket group)", "register_grad_ready")
def test_ddp_takes_our_hook_for_a_finished_gradient(tmp_path):
    """Its default hook raises for a gradient that went straight into the buffer."""

    class Hooked(distributed.DistributedDataParallel):
        def _make_backward_post_hook(self, weight):
            def hook(*_):
                weight.main_grad.add_(10 * weight.grad)
                weight.grad = None
                bucket = self.param_to_bucket_group[weight]
                bucket.register_grad_ready(weight, self.force_all_reduce)

            return hook

    def check():
        wrapped = in_ddp(counting_layer(), Hooked, overlap_grad_reduce=True)
        for _ in range(2):  # only from the second step on does the hook start the sum
            wrapped.zero_grad_buffer()
            wrapped(torch.full((200,), 1.0 + dist.get_rank())).backward()
            wrapped.finish_grad_sync()
        return wrapped.module.weight.main_grad.unique().tolist(), wrapped.dp_cp_group.size()

    assert on_ranks(tmp_path, check, 2) == [([15], 2)] * 2


@relies_on(
    "megatron.core.distributed.DistributedDataParallel",
    *("enable_forward_pre_hook", "use_forward_hook", "bucket_groups"),
)
@relies_on("megatron.core.distributed.(bucket group)", "start_param_sync", "param_gather_handle")
def test_a_bucket_gathers_its_weights_when_we_ask(tmp_path):
    """Compiled code reads weights without calling their module, so we start and await gathers."""

    class Unhooked(distributed.DistributedDataParallel):
        def enable_forward_pre_hook(self):
            self.was_asked = self.use_forward_hook

    def check():
        overlap = {"overlap_grad_reduce": True, "overlap_param_gather": True}
        wrapped = in_ddp(counting_layer(), Unhooked, use_distributed_optimizer=True, **overlap)
        (bucket,), weight = wrapped.bucket_groups, wrapped.module.weight
        weight.data.fill_(dist.get_rank())
        bucket.start_param_sync()
        assert wrapped.was_asked and bucket.param_gather_handle is not None
        bucket.start_param_sync(force_sync=True)
        return weight[0, [0, -1]].tolist(), bucket.param_gather_handle

    assert on_ranks(tmp_path, check, 2) == [([0, 1], None)] * 2


@relies_on(
    "megatron.core.(parameter)",
    *("tensor_model_parallel", "sequence_parallel", "shared", "shared_embedding"),
)
@relies_on(
    "megatron.core.optimizer.MegatronOptimizer",
    *("get_main_grads_for_grad_norm", "get_grads_for_grad_norm"),
)
def test_megatron_reads_the_parallelism_attributes_of_a_parameter(tmp_path):
    """They say which gradients are summed over tensor ranks, and which count in the norm."""
    marks = ["tensor_model_parallel", "sequence_parallel", "shared", "shared_embedding"]

    def check():
        weights = torch.nn.ParameterList(torch.zeros(size) for size in (1, 2, 3, 4))
        for weight, mark in zip(weights, marks, strict=True):
            setattr(weight, mark, True)
        config = megatron_config(tensor_model_parallel_size=2, sequence_parallel=True)
        wrapped = in_ddp(weights, config=config, use_distributed_optimizer=True)
        adam = optimizer_of(wrapped)
        sum(weight.sum() for weight in weights).backward()
        distributed.finalize_model_grads([wrapped])
        adam.prepare_grads()
        (bucket,) = (b for b in wrapped.buffers[0].buckets if weights[3] in b.params)
        assert len(bucket.params) == 1, "a tied embedding's shards must match its copy's"
        return sorted(gradient.tolist() for gradient in grads_for_norm(adam))

    assert on_ranks(tmp_path, check, 2, "tensor") == [[[1], [1] * 4, [2, 2]], [[1]]]


@relies_on("megatron.core.(parameter)", "allreduce")
def test_experts_have_a_separate_gradient_buffer(tmp_path):
    """Its gradient is summed over the ranks that hold the same expert, and not over the others."""

    def check():
        weights = torch.nn.ParameterList(torch.zeros(size) for size in (1, 2))
        weights[1].allreduce = False
        (buffer,) = in_ddp(weights).expert_parallel_buffers
        return [len(weight) for weight in buffer.params]

    assert on_ranks(tmp_path, check) == [[2]]


@relies_on(
    "megatron.core.distributed.DistributedDataParallel",
    *("finish_grad_sync", "scale_gradients", "expt_dp_group", "expert_parallel_bucket_groups"),
)
def test_the_experts_gradients_can_be_summed_alone_and_scaled_by_a_tensor(tmp_path):
    """We skip a sum that has one rank, and rescale the gradients of a step with a bad sample."""

    class ExpertsOnly(distributed.DistributedDataParallel):
        def finish_grad_sync(self, *arguments, **named):
            for buckets in self.expert_parallel_bucket_groups:
                buckets.finish_grad_sync(*arguments, **named)

    def check():
        weights = torch.nn.ParameterList(torch.zeros(1) for _ in range(2))
        weights[1].allreduce = False
        wrapped = in_ddp(weights, ExpertsOnly)
        (sum(weights) * (1 + dist.get_rank())).backward()
        distributed.finalize_model_grads([wrapped])
        wrapped.scale_gradients(torch.tensor(2, dtype=torch.float64))
        return [weight.main_grad.item() for weight in weights], wrapped.expt_dp_group.size()

    assert on_ranks(tmp_path, check, 2) == [([2, 3], 2), ([4, 3], 2)]


@relies_on(
    "megatron.core.distributed.DistributedDataParallel",
    *("offload_grad_buffers", "restore_grad_buffers"),
)
def test_ddp_can_free_and_restore_its_gradient_buffers(tmp_path):
    """Masters that will be offloaded are first made on the device, in that room."""

    def check():
        wrapped = in_ddp(counting_layer())
        gradient = wrapped.module.weight.main_grad
        wrapped.offload_grad_buffers(synchronize=False, empty_cache=False)
        held = gradient.untyped_storage().nbytes()
        wrapped.restore_grad_buffers(synchronize=False)
        wrapped(torch.ones(200)).backward()
        return held, gradient.unique().tolist()

    assert on_ranks(tmp_path, check) == [(0, [1])]


@relies_on("megatron.core.optimizer", "Adam", "distrib_optimizer.Adam", "USING_PYTORCH_OPTIMIZER")
@relies_on("torch.Tensor", "type")
def test_megatron_builds_the_adam_that_we_name(tmp_path):
    """It would take Transformer Engine's wherever that is installed, and reject CPU weights."""

    class Named(torch.optim.SGD):
        def __init__(self, params, adam_w_mode, **_):
            super().__init__(params)

    def check():
        optimizer.Adam = optimizer.distrib_optimizer.Adam = Named
        built = []
        for optimizer.USING_PYTORCH_OPTIMIZER in (False, True):
            wrapped = in_ddp(counting_layer(), use_distributed_optimizer=not built)
            built.append(type(optimizer_of(wrapped).optimizer).__name__)
        return built, torch.zeros(1).type()

    assert on_ranks(tmp_path, check) == [(["Named", "AdamW"], "torch.FloatTensor")]


@relies_on("megatron.core.optimizer.MixedPrecisionOptimizer", "_copy_model_grads_to_main_grads")
@relies_on("megatron.core.(parameter)", "main_param")
def test_fp16_gradients_reach_the_masters_still_scaled(tmp_path):
    """Adam unscales them as it reads them, which saves a pass and a wait for the GPU."""

    def check():
        wrapped = in_ddp(counting_layer(torch.float16))
        adam = optimizer_of(wrapped, fp16=True, initial_loss_scale=8)
        adam.scale_loss(wrapped(torch.ones(200).half())).backward()
        adam._copy_model_grads_to_main_grads()
        return wrapped.module.weight.main_param.grad.unique().tolist()

    assert on_ranks(tmp_path, check) == [[8]]


@relies_on(
    "megatron.core.optimizer.DistributedOptimizer",
    *("_get_model_param_range_map", "model_fp32_groups", "model_float16_groups"),
    *("shard_fp32_groups", "shard_fp32_from_float16_groups"),
)
def test_the_distributed_optimizer_exposes_its_shard_offsets(tmp_path):
    """A checkpoint stores each shard at its place in the whole weight."""

    def check():
        shards = []
        for dtype in (torch.float32, torch.bfloat16):
            wrapped = in_ddp(counting_layer(dtype), use_distributed_optimizer=True)
            adam = optimizer_of(wrapped, bf16=dtype == torch.bfloat16, params_dtype=dtype)
            (weight,) = chain(*adam.model_fp32_groups, *adam.model_float16_groups)
            (shard,) = chain(*adam.shard_fp32_groups, *adam.shard_fp32_from_float16_groups)
            start = adam._get_model_param_range_map(weight)["param"].start
            assert shard.tolist() == list(range(start, start + len(shard)))
            shards.append(shard.tolist())
        return shards

    for first, second in zip(*on_ranks(tmp_path, check, 2), strict=True):
        assert first and second and first + second == list(range(200))


@relies_on(
    "megatron.core.optimizer.grad_scaler.DynamicGradScaler",
    *("_scale", "_growth_tracker", "_hysteresis_tracker"),
)
def test_the_loss_scale_is_three_attributes():
    """We restore them ourselves, because its `load_state_dict` needs a GPU."""
    scaler = optimizer.grad_scaler.DynamicGradScaler(2.0, 1.0, 2.0, 0.5, 10, 1)
    scaler._scale, scaler._growth_tracker, scaler._hysteresis_tracker = torch.tensor([8.0]), 9, 3
    state = {name: float(value) for name, value in scaler.state_dict().items()}
    assert state == {"scale": 8, "growth_tracker": 9, "hysteresis_tracker": 3}
    scaler.update(False)
    assert scaler.scale.item() == 16


@relies_on(
    "megatron.core.dist_checkpointing.strategies.torch",
    *("mcore_to_pyt_state_dict", "MCoreSavePlanner"),
)
def test_megatron_plans_uneven_shards_without_a_collective(tmp_path):
    """Its background save differs between releases, so we hand its plan to torch's writer."""
    from megatron.core.dist_checkpointing import ShardedTensor
    from megatron.core.dist_checkpointing.strategies import torch as torch_dist

    def check():
        whole = torch.arange(5.0)
        shards = [
            ShardedTensor(
                "w", whole[start:stop], whole.dtype, (stop - start,), (5,), (start,), None
            )
            for start, stop in ((0, 1), (3, 5))
        ]
        planner = torch_dist.MCoreSavePlanner(flatten_state_dict=False)
        planner.set_up_planner(torch_dist.mcore_to_pyt_state_dict({"w": shards}))
        return [
            (item.index.fqn, *item.index.offset, planner.resolve_data(item).tolist())
            for item in planner.create_local_plan().items
        ]

    assert on_ranks(tmp_path, check) == [[("w", 0, [0]), ("w", 3, [3, 4])]]


# torch


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@relies_on("torch.distributed.checkpoint", "filesystem._StorageInfo")
@relies_on("torch.distributed.checkpoint", "metadata._MEM_FORMAT_ENCODING")
@relies_on("torch.serialization", "_get_layout")
def test_checkpoint_metadata_is_made_of_the_names_that_we_allow(tmp_path):
    """We read it with an unpickler that runs no code, and then seek to each block."""
    dcp.save({"w": torch.arange(3.0)}, checkpoint_id=tmp_path, no_dist=True)
    words = [word for _, word, _ in pickletools.genops((tmp_path / ".metadata").read_bytes())]
    private = {w for w in words if isinstance(w, str) and w[:1] == "_" and w[:2] != "__"}
    assert private == {"_StorageInfo", "_MEM_FORMAT_ENCODING", "_get_layout"}
    (place,) = dcp.FileSystemReader(tmp_path).read_metadata().storage_data.values()
    block = (tmp_path / place.relative_path).read_bytes()[place.offset :][: place.length]
    assert torch.load(io.BytesIO(block)).tolist() == [0, 1, 2]


@relies_on("torch.nn.Module", "_buffers")
def test_a_modules_buffers_can_be_put_back():
    """megatron-core's `Float16Module` casts them down, and rotary frequencies must stay exact."""
    module = torch.nn.Module()
    module.register_buffer("frequencies", torch.tensor([1 / 3]), persistent=False)
    own = dict(module._buffers)
    module.half()._buffers.update(own)
    assert module.frequencies == torch.tensor(1 / 3) and not module.state_dict()


@relies_on("torch.Tensor", "_base")
def test_a_view_exposes_its_base_tensor():
    """Offloading leaves views of weights on the device."""
    weight = torch.nn.Parameter(torch.ones(2, 2))
    assert weight.T[:1]._base is weight and weight._base is None and (weight * 2)._base is None


@relies_on("torch.Tensor", "_version")
def test_a_tensor_counts_in_place_changes():
    """We detect a loss that was changed after its backward pass, without reading it."""
    loss = torch.ones(())
    before = loss._version
    assert (loss * 2).item() == 2 and loss._version == before
    assert loss.mul_(2)._version != before


@relies_on(
    "torch.autograd.graph.Node",
    *("_saved_self", "_saved_other", "_saved_approximate", "_raw_saved_self", "_raw_saved_other"),
)
def test_an_autograd_node_exposes_what_it_has_saved():
    """The transformers backend computes cheap activations again from their nodes' inputs."""
    x, y = (torch.tensor(value, requires_grad=True) for value in (2.0, 3.0))
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.clone):
        product, gelu = (x * y).grad_fn, torch.nn.functional.gelu(x, approximate="tanh").grad_fn
    assert (product._saved_self, product._saved_other, gelu._saved_approximate) == (2, 3, "tanh")
    assert (
        product._raw_saved_self.unpack_hook is product._raw_saved_other.unpack_hook is torch.clone
    )


@relies_on("torch.nn.Module", "_forward_hooks", "_forward_pre_hooks")
def test_a_module_exposes_its_hook_dictionaries():
    """A layer with a user's hook inside must not run the graph that all layers share."""
    module = torch.nn.Identity()
    kept = module._forward_pre_hooks, module._forward_hooks, module._backward_hooks
    assert not any(kept)
    module.register_forward_pre_hook(print), module.register_forward_hook(print)
    module.register_full_backward_hook(print)
    assert all(kept)


@relies_on("torch.Tensor", "_dynamo_dynamic_indices")
def test_a_tensor_exposes_its_dynamic_dimensions():
    """Marking a pack's tables again for every layer would take the host's time."""
    tensor = torch.ones(3)
    assert not hasattr(tensor, "_dynamo_dynamic_indices")
    torch._dynamo.mark_dynamic(tensor, 0)
    assert tensor._dynamo_dynamic_indices == {0}


@relies_on("torch.Tensor", "_backward_hooks")
def test_a_weight_exposes_its_hooks():
    """A gradient may bypass autograd only if no user's hook would miss it."""
    weight = torch.nn.Parameter(torch.ones(1))
    assert not weight._backward_hooks
    with weight.register_hook(print):
        assert weight._backward_hooks
    assert not weight._backward_hooks


@relies_on("torch.optim.AdamW", "grad_scale", "found_inf")
@relies_on("torch", "_foreach_copy_")
def test_fused_adam_divides_the_gradients_or_skips_and_one_call_copies_the_weights():
    """Clipping, unscaling and skipping a step then take no pass of their own, and no wait."""
    weight, half = torch.nn.Parameter(torch.zeros(1)), torch.ones(1, dtype=torch.bfloat16)
    adam = torch.optim.AdamW([weight], lr=2, betas=(0.5, 0.0), weight_decay=0, fused=True)
    for adam.found_inf in torch.tensor(1.0), torch.tensor(0.0):
        weight.grad, adam.grad_scale = torch.tensor([24.0]), torch.tensor(4.0)
        adam.step()
    assert (adam.state[weight]["exp_avg"].item(), adam.state[weight]["step"].item()) == (3, 1)
    torch._foreach_copy_([half], [weight.detach()])
    assert half.item() == -2


@relies_on("torch", "_scaled_mm")
def test_the_fp8_matmul_applies_both_scales():
    """It is the product behind `model.decoder.fp8` on a GPU."""
    left, right = (torch.full((16, 32), value).to(torch.float8_e4m3fn) for value in (1.0, 2.0))
    scales = torch.tensor(0.5), torch.tensor(3.0)
    result = torch._scaled_mm(left, right.T, *scales, out_dtype=torch.float32)
    assert torch.equal(result, torch.full((16, 16), 32 * 2 * 0.5 * 3))


@relies_on("torch.ops.aten", "_flash_attention_forward.default")
@relies_on("torch.ops.aten", "_flash_attention_backward.default")
def test_the_flash_operator_takes_packed_rows_and_a_window():
    """The public `varlen_attn` lacks grouped keys before torch 2.13. Only a GPU runs it."""
    schema = torch.ops.aten._flash_attention_forward.default._schema
    names = [argument.name for argument in schema.arguments]
    assert names[:7] == ["query", "key", "value", "cum_seq_q", "cum_seq_k", "max_q", "max_k"]
    required = [argument.name for argument in schema.arguments if not argument.has_default_value()]
    assert required[7:] == ["dropout_p", "is_causal", "return_debug_mask"]
    assert {"scale", "window_size_left", "window_size_right"} <= set(names)
    assert schema.returns[0].name == "output"
    backward = [
        each.name for each in torch.ops.aten._flash_attention_backward.default._schema.arguments
    ]
    assert backward[:12] == ["grad_out", *names[:3], "out", "logsumexp", *names[3:9]]


@relies_on("torch.nn.attention.restore_flash_attention_impl", "_raise_warn")
def test_the_default_flash_kernel_is_restored_without_a_warning(caplog, monkeypatch):
    """A kernel that fails its trial may never have been activated."""
    monkeypatch.setattr("logging.Logger.handle", lambda _, record: caplog.handler.emit(record))
    torch.nn.attention.restore_flash_attention_impl(_raise_warn=False)
    assert not caplog.records
    torch.nn.attention.restore_flash_attention_impl()
    assert caplog.records


@relies_on(
    "torch.distributed._symmetric_memory",
    *("_fused_all_gather_matmul_fallback", "_fused_matmul_reduce_scatter_fallback"),
)
@relies_on("torch.ops.symm_mem", "fused_all_gather_matmul", "fused_matmul_reduce_scatter")
def test_the_overlapped_matmuls_have_fallbacks(tmp_path):
    """`tp_comm_overlap` calls the operators, and a CPU runs their fallbacks instead."""

    def check():
        rows, twice = torch.tensor([[1.0 + dist.get_rank()]]), torch.tensor([[2.0]])
        name = dist.group.WORLD.group_name
        whole, (product,) = torch.ops.symm_mem.fused_all_gather_matmul(rows, [twice], 0, name)
        share = torch.ops.symm_mem.fused_matmul_reduce_scatter(whole, rows, "sum", 0, name)
        return product.tolist(), share.tolist()

    assert on_ranks(tmp_path, check, 2) == [([[2], [4]], [[3]]), ([[2], [4]], [[6]])]


@relies_on("torch._dynamo", "mark_dynamic", "config.recompile_limit", "exc.TorchDynamoException")
def test_dynamo_compiles_once_for_any_rows_and_raises_its_own_errors():
    """Packs differ in length, stacks need many graphs, and a failure must become one message."""
    hints = []

    def backend(graph, inputs):
        hints.extend(size.node.hint for size in inputs if isinstance(size, torch.SymInt))
        return graph

    compiled = torch.compile(lambda x: x + 1, backend=backend, fullgraph=True, dynamic=False)
    for rows in (3, 5):
        torch._dynamo.mark_dynamic(tensor := torch.ones(rows), 0, hint_override=64)
        compiled(tensor)
    assert hints == [64]
    with (
        torch._dynamo.config.patch(recompile_limit=1),
        pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit),
    ):
        compiled(torch.ones(2, 2))
    with pytest.raises(torch._dynamo.exc.TorchDynamoException):
        torch.compile(lambda x: x - 1, backend=lambda *_: 1 / 0)(tensor)


@relies_on("torch._inductor.codegen.cpp.CppKernel", "need_use_acc_helper")
@relies_on("torch._inductor.virtualized.V", "graph.sizevars.shape_env.suppress_guards")
def test_inductor_guards_on_the_length_of_a_sum_unless_suppressed():
    """Without that guard, a CPU compiles one kernel for short packs and long ones."""
    from torch._dynamo.source import ConstantSource
    from torch._inductor.codegen.cpp import CppKernel
    from torch._inductor.sizevars import SizeVarAllocator
    from torch._inductor.virtualized import V

    decide, sizes = inspect.unwrap(CppKernel.need_use_acc_helper), SizeVarAllocator()
    rows = sizes.shape_env.create_symbol(8192, ConstantSource("rows"))
    kernel = SimpleNamespace(call_ranges=[rows], reduction_depth=0)
    with V.set_graph_handler(SimpleNamespace(sizevars=sizes)):
        with V.graph.sizevars.shape_env.suppress_guards():
            assert decide(kernel, "sum", torch.float32, False)
        assert not sizes.shape_env.guards
        decide(kernel, "sum", torch.float32, False)
        assert sizes.shape_env.guards


# Lightning


def quiet_trainer(**settings):
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return L.Trainer(accelerator="cpu", **dict.fromkeys(off, False), **settings)


@relies_on("lightning.pytorch.loops", "_FitLoop", "_TrainingEpochLoop")
@relies_on("lightning.pytorch.loops._FitLoop", "on_advance_start", "on_advance_end")
@relies_on(
    "lightning.pytorch.loops._TrainingEpochLoop",
    *("reset", "advance", "on_advance_end", "_should_check_val_fx", "_batches_that_stepped"),
)
def test_lightning_runs_loops_that_we_start_at_a_step():
    """Its own saved loop state can repeat or miss a validation, so ours follows from the step."""
    from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop

    events = []

    def noting(base, *names):
        def noted(name):
            def method(self, *arguments):
                events.append(f"{base.__name__}.{name}")
                getattr(base, name)(self, *arguments)

            return method

        return type("Noting", (base,), {name: noted(name) for name in names})

    class Steps(noting(_TrainingEpochLoop, "reset", "advance", "on_advance_end")):
        def _should_check_val_fx(self, data_fetcher):
            return self.global_step == 6

    class Model(BoringModel):
        def on_validation_start(self):
            events.append((self.global_step, self.current_epoch, steps._batches_that_stepped))

    trainer = quiet_trainer(max_steps=7, limit_val_batches=1, num_sanity_val_steps=0)
    trainer.fit_loop = noting(_FitLoop, "on_advance_start", "on_advance_end")(
        trainer, max_epochs=-1
    )
    trainer.fit_loop.epoch_loop = steps = Steps(trainer, max_steps=7)
    steps.automatic_optimization.optim_progress.optimizer.step.total.increment_by(5)
    trainer.fit_loop.epoch_progress.increment_by(2)
    steps._batches_that_stepped = 5
    trainer.fit(Model())
    step = ["_TrainingEpochLoop.advance", "_TrainingEpochLoop.on_advance_end"]
    start = ["_FitLoop.on_advance_start", "_TrainingEpochLoop.reset"]
    assert events == [*start, *step, (6, 2, 5), *step, "_FitLoop.on_advance_end"]
    assert steps._batches_that_stepped == 7


@relies_on("lightning.pytorch.Trainer", "_signal_connector.register_signal_handlers")
@relies_on("lightning.pytorch.loops._TrainingEpochLoop", "_broadcast_sigterm_tensor")
def test_lightnings_handling_of_sigterm_can_be_turned_off(monkeypatch):
    """Its handler can hang a rank, and its broadcast at each step makes the host wait for a GPU."""
    handlers, broadcasts, before = [], [], signal.getsignal(signal.SIGTERM)

    class Model(BoringModel):
        def on_train_start(self):
            handlers.append(signal.getsignal(signal.SIGTERM))
            self.trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: broadcasts.append(
                1
            )
            self.trainer.strategy.world_size = 2
            monkeypatch.setattr(dist, "is_initialized", lambda: True)

        def on_train_batch_start(self, *_):
            monkeypatch.undo()

    stock, ours = (quiet_trainer(max_steps=1, limit_val_batches=0) for _ in range(2))
    ours._signal_connector.register_signal_handlers = lambda: None
    for trainer in (stock, ours):
        trainer.fit(Model())
    assert handlers[0] != before == handlers[1] and broadcasts == [1, 1]


@relies_on("lightning.pytorch.utilities.rank_zero_only", "rank")
@relies_on("lightning.fabric.loggers.logger", "_DummyExperiment")
@relies_on("lightning.pytorch.loggers.WandbLogger", "_experiment", "_project")
def test_the_wandb_logger_uses_the_run_that_we_give_it_on_rank_zero(tmp_path, monkeypatch):
    """We start the run ourselves, and a forked rank has inherited its parent's rank."""
    from lightning.fabric.loggers.logger import _DummyExperiment
    from lightning.pytorch.utilities import rank_zero_only

    logger = L.loggers.WandbLogger(save_dir=tmp_path, project="mine")
    assert (logger._experiment, logger._project) == (None, "mine")
    logger._experiment = run = object()
    monkeypatch.setattr(rank_zero_only, "rank", 0)
    assert logger.experiment is run
    monkeypatch.setattr(rank_zero_only, "rank", 1)
    assert isinstance(logger.experiment, _DummyExperiment)
    assert logger.experiment.log({"loss": 1}) is None


@relies_on("lightning.pytorch.loops._FitLoop", "__class__", "_can_stop_early")
@relies_on("lightning.pytorch.Trainer", "_val_check_time_interval")
def test_a_trainers_loop_keeps_its_limits_in_another_class():
    """A user's own Trainer gets our loops in place, and we read the limits that it was given."""
    trainer, seen = quiet_trainer(min_epochs=0, min_steps=2, max_steps=3, limit_val_batches=0), []

    class Loop(type(trainer.fit_loop)):
        def advance(self):
            seen.append("ours")
            super().advance()

    class Model(BoringModel):
        def on_train_batch_end(self, *_):
            seen.append(trainer.fit_loop._can_stop_early)

    trainer.fit_loop.__class__ = Loop
    trainer.fit(Model())
    assert seen == ["ours", False, True, True]
    assert trainer._val_check_time_interval is None
    assert quiet_trainer(val_check_interval={"minutes": 1})._val_check_time_interval == 60


@relies_on("lightning.pytorch.Trainer", "_signal_connector._original_handlers")
def test_lightning_restores_the_handlers_that_it_holds_after_a_ctrl_c():
    """It ignores the signal meanwhile, so without them a notebook could be interrupted once."""
    before, trainer = signal.getsignal(signal.SIGINT), quiet_trainer(limit_val_batches=0)
    trainer._signal_connector.register_signal_handlers = lambda: None
    trainer._signal_connector._original_handlers = {signal.SIGINT: before}

    class Model(BoringModel):
        def on_train_start(self):
            raise KeyboardInterrupt

    try:
        with pytest.raises(SystemExit):
            trainer.fit(Model())
    finally:
        assert signal.signal(signal.SIGINT, before) == before


@relies_on("lightning.pytorch.strategies.DDPStrategy", "_configure_launcher", "_launcher")
def test_a_trainer_asks_its_strategy_to_make_the_launcher():
    """`MegatronStrategy` overrides this to install our launcher."""
    launcher = SimpleNamespace(is_interactive_compatible=True)

    class Strategy(L.strategies.DDPStrategy):
        def _configure_launcher(self):
            self._launcher = launcher

    assert quiet_trainer(strategy=Strategy(), devices=2).strategy.launcher is launcher


@relies_on("lightning.pytorch.strategies.launchers", "_SubprocessScriptLauncher")
@relies_on(
    "lightning.pytorch.strategies.launchers._SubprocessScriptLauncher",
    *("launch", "is_interactive_compatible"),
)
def test_lightning_runs_the_script_again_for_each_other_rank(monkeypatch):
    """Our launcher extends it with a file store, and with a way that works in a notebook."""
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher

    module, started = sys.modules[_SubprocessScriptLauncher.__module__], []
    monkeypatch.setattr(module.os, "environ", {"OMP_NUM_THREADS": "1", "MASTER_PORT": "1"})
    monkeypatch.setattr(module.subprocess, "Popen", lambda _, env, **__: started.append(env))
    monkeypatch.setattr(module, "_launch_process_observer", lambda _: None)
    launcher = _SubprocessScriptLauncher(LightningEnvironment(), num_processes=3, num_nodes=1)
    assert launcher.launch(abs, -4, trainer=None) == 4 and not launcher.is_interactive_compatible
    assert [env["LOCAL_RANK"] for env in started] == ["1", "2"]
    assert all(env["OMP_NUM_THREADS"] == "1" for env in started)


# Hydra


@relies_on("hydra._internal.callbacks", "Callbacks")
def test_hydras_context_takes_the_callbacks_of_a_config():
    """A launcher needs a `HydraContext`, which has no public way to be made."""
    from hydra._internal.callbacks import Callbacks
    from hydra.types import HydraContext
    from omegaconf import OmegaConf

    plain, started = {"_target_": "hydra.experimental.callback.Callback"}, []
    config = OmegaConf.create({"hydra": {"callbacks": {"plain": plain}}})
    context = HydraContext(config_loader=None, callbacks=Callbacks(config))
    context.callbacks.callbacks[0].on_job_start = lambda config, **_: started.append(config)
    context.callbacks.on_job_start(config=config, task_function=print)
    assert started == [config]


@relies_on("hydra.plugins.sweeper.Sweeper", "launcher", "validate_batch_is_legal")
def test_a_sweeper_uses_the_launcher_and_the_check_that_we_give_it(tmp_path):
    """Ours checks every job before the first starts, and reports a mistake as our commands do."""
    from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
    from omegaconf import OmegaConf

    sweeper, calls = BasicSweeper(max_batch_size=None), []
    sweeper.config = OmegaConf.create({"hydra": {"sweep": {"dir": str(tmp_path)}}})
    sweeper.hydra_context = SimpleNamespace(config_loader=None)
    sweeper.validate_batch_is_legal = calls.append
    sweeper.launcher = SimpleNamespace(launch=lambda jobs, **_: calls.append(jobs) or [])
    sweeper.sweep(["x=1,2"])
    assert calls == [[["x=1"], ["x=2"]]] * 2


# Other libraries


@relies_on("thrift.protocol.TCompactProtocol", "readString")
def test_thrift_skips_bytes_with_the_reader_that_we_give_it():
    """It would decode the statistics in a Parquet page's header, which are not text."""
    from thrift.protocol.TCompactProtocol import TCompactProtocol
    from thrift.Thrift import TType
    from thrift.transport.TTransport import TMemoryBuffer

    stock, ours = (TCompactProtocol(TMemoryBuffer(b"\x18\x01\xff\x00")) for _ in range(2))
    ours.readString = ours.readBinary
    ours.skip(TType.STRUCT)
    with pytest.raises(UnicodeDecodeError):
        stock.skip(TType.STRUCT)


@relies_on("bitsandbytes.backends.cpu.ops", "kernels")
def test_bitsandbytes_does_without_the_kernels_package():
    """We hide that package while we import it, or some CPUs would download a kernel."""
    source = Path(find_spec("bitsandbytes").origin).with_name("backends") / "cpu" / "ops.py"
    text = source.read_text()
    guarded = [node.body[0] for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Try)]
    assert [getattr(node, "module", None) for node in guarded].count("kernels") == 1
    assert len(re.findall(r"(?m)^ *(from|import) kernels\b", text)) == 1


@relies_on("multiprocessing.util", "Finalize")
def test_a_finalizer_runs_only_when_the_process_that_made_it_ends(tmp_path):
    """A forked rank removes its scratch files so, and its workers must leave them alone."""
    fork, scratch = multiprocessing.get_context("fork"), tmp_path / "scratch"

    def run(function):
        (process := fork.Process(target=function)).start()
        process.join()
        return process.exitcode

    def rank():
        scratch.touch()
        multiprocessing.util.Finalize(None, scratch.unlink, exitpriority=0)
        sys.exit(run(int) or not scratch.exists())

    assert run(rank) == 0 and not scratch.exists()


@relies_on("optuna.Study", "stop")
def test_optunas_grid_stops_a_study_that_it_may_not_stop():
    """Hydra's plug-in counts the trials itself, and hides this error only after a success."""
    import optuna

    study = optuna.create_study(sampler=optuna.samplers.GridSampler({"x": [1]}))
    trial = study.ask()
    trial.suggest_categorical("x", [1])
    with pytest.raises(RuntimeError, match=r"Study\.stop"):
        study.tell(trial, state=optuna.trial.TrialState.FAIL)


@relies_on("wandb.sdk.data_types._private", "MEDIA_TMP.name")
def test_wandb_stages_images_in_one_folder():
    """A fork that ends removes that folder, so we make it again before we log an image."""
    import wandb
    from wandb.sdk.data_types._private import MEDIA_TMP

    Path(MEDIA_TMP.name).mkdir(mode=0o700, exist_ok=True)
    before = set(Path(MEDIA_TMP.name).iterdir())
    wandb.Image(PIL.Image.new("RGB", (2, 2)))
    assert len(set(Path(MEDIA_TMP.name).iterdir()) - before) == 1


@relies_on("wandb.sdk", "lib.wbauth.authenticate_session", "wandb_setup.singleton")
def test_wandb_looks_for_a_key_without_a_prompt():
    """A run with no key is logged offline, and never waits for somebody to type one."""
    from wandb.sdk import wandb_setup
    from wandb.sdk.lib import wbauth

    inspect.signature(wandb_setup.singleton).bind()
    call = inspect.signature(wbauth.authenticate_session).bind(host="", source="", prompt=False)
    call.apply_defaults()
    assert call.arguments["verify"] is False, "it would ask the server"


@relies_on("transformers.utils.chat_template_utils", "render_jinja_template")
def test_transformers_renders_a_template_without_a_tokenizer():
    """Its tokenizer classes import torch, which data workers do without."""
    from transformers.utils.chat_template_utils import render_jinja_template

    template = "{{ bos }}{{ messages[0].content }}{{ tools[0].name }}{{ add_generation_prompt }}"
    settings = {"chat_template": template, "add_generation_prompt": True, "bos": "<"}
    texts, _ = render_jinja_template([[{"content": "a"}]], tools=[{"name": "b"}], **settings)
    assert texts == ["<abTrue"]


@relies_on("transformers.processing_utils.ProcessingKwargs", "_defaults")
def test_a_processor_has_defaults_that_override_its_parts_settings():
    """A checkpoint's own processor may. A user's setting that one would override is an error."""
    from transformers.processing_utils import ProcessingKwargs, ProcessorMixin

    class OwnKwargs(ProcessingKwargs, total=False):
        _defaults = {"images_kwargs": {"do_resize": False}}  # noqa: RUF012

    merged = object.__new__(ProcessorMixin)._merge_kwargs(OwnKwargs)
    assert merged["images_kwargs"]["do_resize"] is False


@relies_on("torch.ops.mkldnn", "_linear_pointwise")
def test_onednn_multiplies_plain_tensors():
    """torch's public functions send fp32 products to MKL, which is slow on AMD's processors."""
    rows, weight = torch.randn(3, 5), torch.randn(5, 7)
    product = torch.ops.mkldnn._linear_pointwise(rows, weight.T, None, "none", [], "")
    torch.testing.assert_close(product, rows @ weight)


def tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 16}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, eos_token_id=None, **sizes)).eval()


@relies_on("transformers.PreTrainedConfig", "_attn_implementation", "_attn_implementation_internal")
def test_transformers_looks_up_the_attention_function_in_each_call():
    """The transformers backend switches only the decoder to packed attention, for one call."""
    model = tiny_llama()
    model.config._attn_implementation_internal = "eager"
    assert model.config._attn_implementation == "eager"
    assert model(torch.tensor([[1, 2]]), output_attentions=True).attentions[0].shape == (1, 2, 2, 2)


@relies_on("transformers.GenerationMixin", "_prefill", "_update_model_kwargs_for_generation")
def test_transformers_lets_a_custom_loop_prefill_and_step():
    """Our generation loop takes over from `generate`, once that has prepared the model's inputs."""

    def loop(model, input_ids, logits_processor, stopping_criteria, generation_config, **inputs):
        outputs = model._prefill(input_ids, generation_config, inputs)
        return model._update_model_kwargs_for_generation(outputs, inputs, False)

    inputs = tiny_llama().generate(torch.tensor([[1, 2]]), custom_generate=loop, max_new_tokens=1)
    assert inputs["cache"].get_seq_length() == 2 and inputs["position_ids"].tolist() == [[0, 1, 2]]


@relies_on("transformers.PreTrainedModel", "_get_dtype_plan")
def test_transformers_names_the_modules_that_stay_in_float32():
    """We allocate a model's weights ourselves, in the dtypes that `from_pretrained` would use."""
    model = tiny_llama()
    model._keep_in_fp32_modules_strict = {"norm"}
    assert model._get_dtype_plan(torch.bfloat16) == {"norm": torch.float32}


@relies_on("torch.nn.Module", "forward")
def test_a_module_calls_the_forward_in_its_own_dict():
    """That gives one layer of a transformers model an adapter, and keeps its class and names."""
    layer = torch.nn.Linear(1, 1)
    vars(layer)["forward"] = lambda _: "replaced"
    assert layer(None) == "replaced"


@pytest.mark.parametrize(
    ("module", "limit"),
    [
        (PIL.Image, "MAX_IMAGE_PIXELS"),
        (PIL.PngImagePlugin, "MAX_TEXT_CHUNK"),
        (PIL.PngImagePlugin, "MAX_TEXT_MEMORY"),
    ],
)
@relies_on("PIL.Image", "MAX_IMAGE_PIXELS")
@relies_on("PIL.PngImagePlugin", "MAX_TEXT_CHUNK", "MAX_TEXT_MEMORY")
def test_pillow_reads_its_limits_when_it_opens_a_file(monkeypatch, module, limit):
    """We raise them, for large scans and for the long histories that Photoshop writes."""
    file, text = io.BytesIO(), PIL.PngImagePlugin.PngInfo()
    text.add_text("history", "x" * 100, zip=True)
    PIL.Image.new("L", (10, 10)).save(file, "png", pnginfo=text)
    assert PIL.Image.open(file).size == (10, 10)
    monkeypatch.setattr(module, limit, 10)
    with pytest.raises((ValueError, PIL.Image.DecompressionBombError)):
        PIL.Image.open(file)


@relies_on("atexit", "_clear", "_run_exitfuncs")
def test_a_fork_can_run_its_own_exit_functions_alone():
    """A rank must not run the launcher's, and it never reaches the interpreter's exit."""

    def rank():
        ran = []
        atexit.register(ran.append, "inherited")
        atexit._clear()
        atexit.register(ran.append, "own")
        atexit._run_exitfuncs()
        sys.exit(ran != ["own"])

    process = multiprocessing.get_context("fork").Process(target=rank)
    process.start()
    process.join()
    assert process.exitcode == 0


if __name__ == "__main__":
    for test in dict.fromkeys(INVENTORY.values()):
        print(f"\n{test.__name__}\n  {test.__doc__}")
        for entry in (entry for entry in INVENTORY if INVENTORY[entry] is test):
            print(f"  {entry}: {', '.join(users_of(entry))}")
