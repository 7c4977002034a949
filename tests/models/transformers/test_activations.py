"""Cheap activations are not kept for the backward pass, and no gradient changes."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from nemo_vlm.models.transformers.activations import lean_activations


def changed_in_place(x, y):
    product = x * y
    product.detach().add_(1)
    return product


# The operation, and whether its output must be kept.
OPERATIONS = {
    "swiglu": (lambda x, y: F.silu(x) * y, False),
    "gelu": (lambda x, _: F.gelu(x), False),
    "tanh gelu": (lambda x, _: F.gelu(x, approximate="tanh"), False),
    "rms norm": (lambda x, y: y[0, 0] * (x * x.pow(2).mean(-1, keepdim=True).rsqrt()), False),
    "strided view": (lambda x, y: (x.mT * y.mT).mT[1:], False),
    "frozen factor": (lambda x, y: x * y.detach(), True),
    "constant factor": (lambda x, _: x * 2, True),
    "in place": (changed_in_place, True),
    "checkpointed": (partial(checkpoint, torch.mul, use_reentrant=False), True),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("operation", "is_kept"), OPERATIONS.values(), ids=OPERATIONS)
def test_an_output_is_freed_if_it_can_be_recomputed_exactly(operation, is_kept, dtype):
    shapes = (3, 5, 8), (3, 5, 8), (4, 8)
    leaves = x, y, weight = [torch.randn(s, dtype=dtype, requires_grad=True) for s in shapes]

    def run(context):
        with context:
            hidden = operation(x, y)
            memory, loss = StorageWeakRef(hidden.untyped_storage()), F.linear(hidden, weight).sum()
        del hidden
        return not memory.expired(), torch.autograd.grad(loss, leaves, materialize_grads=True)

    (usually_kept, expected), (kept, gradients) = run(nullcontext()), run(lean_activations())
    assert usually_kept and kept == is_kept
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)


def test_changing_a_kept_tensor_in_place_is_still_an_error():
    with lean_activations():
        result = torch.ones(2, requires_grad=True).exp().add_(1)
    with pytest.raises(RuntimeError, match="in place"):
        result.sum().backward()
