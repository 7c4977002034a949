"""Computes cheap activations again in the backward pass, instead of keeping them.

Autograd keeps both the input and the output of a GELU, a SiLU or a product, as in an MLP or an
RMSNorm. The output follows from the input in one elementwise operation, with the same bits. The
native layers have custom backward passes for this, whereas these hooks work with any model.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@contextmanager
def lean_activations() -> Iterator[None]:
    """Surrounds a forward pass. Gradient checkpointing takes over in the layers that have it."""
    with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack):
        yield


def _pack(tensor: Tensor) -> Callable[[], Tensor]:
    """Returns a function that gives the tensor's values back."""
    base = tensor if tensor._base is None else tensor._base
    is_unchanged = base._version == 0 and base.dtype == tensor.dtype
    if not (is_unchanged and (formula := _formula(base.grad_fn))):
        # Detached, as a node's own output would otherwise hold the node.
        return partial(_unchanged, tensor.detach(), tensor._version)
    view = tensor.shape, tensor.stride(), tensor.storage_offset()
    return lambda: formula().as_strided(*view)


def _unpack(values: Callable[[], Tensor]) -> Tensor:
    return values()


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """Returns a kept tensor, after the check that autograd skips once it has hooks."""
    if tensor._version != version:
        raise RuntimeError("The model changed a tensor in place that its backward pass needs.")
    return tensor


def _formula(node: Any) -> Callable[[], Tensor] | None:
    """Returns a function that computes an autograd node's output from what the node keeps."""
    kind = type(node).__name__
    if kind == "MulBackward0" and _is_kept(node._raw_saved_self, node._raw_saved_other):
        return lambda: node._saved_self * node._saved_other
    if kind == "SiluBackward0" and _is_kept(node._raw_saved_self):
        return lambda: F.silu(node._saved_self)
    if kind == "GeluBackward0" and _is_kept(node._raw_saved_self):
        return lambda: F.gelu(node._saved_self, approximate=node._saved_approximate)
    return None


def _is_kept(*inputs: Any) -> bool:
    """Returns whether these hooks hold the inputs. A checkpointed one can be read only once."""
    return all(saved.unpack_hook is _unpack for saved in inputs)
