"""Lets unmodified megatron-core run on a CPU.

megatron-core names CUDA wherever it makes a tensor or draws random numbers. Inside its modules,
and only there, `torch` is rebound to a stand-in that means the CPU by it. Lightning and users'
code still see the real `torch.cuda`.
"""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

import torch

_FACTORIES = ("tensor", "zeros", "ones", "empty", "full", "arange", "empty_like", "zeros_like")


class _StandIn(ModuleType):
    """A module with some of its names replaced."""

    def __init__(self, real: ModuleType, **replaced: Any) -> None:
        super().__init__(real.__name__)
        self.__dict__.update(replaced, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def make(*args: Any, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


def _rng_state(*_: Any, **__: Any) -> torch.Tensor:
    return torch.get_rng_state()


def _set_rng_state(state: torch.Tensor, *_: Any, **__: Any) -> None:
    torch.set_rng_state(state)


def _nothing(*_: Any, **__: Any) -> None:
    return None


_TORCH = _StandIn(
    torch,
    cuda=_StandIn(
        torch.cuda,
        current_device=torch.get_default_device,  # "meta" when a model is only being counted
        synchronize=_nothing,
        empty_cache=_nothing,
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=_rng_state,
    ),
    **{name: _on_cpu(getattr(torch, name)) for name in _FACTORIES},
)


def _adapt(module: ModuleType) -> None:
    if module.__dict__.get("torch") is torch:
        module.__dict__["torch"] = _TORCH
    if module.__name__ == "megatron.core.tensor_parallel.layers":
        module.__dict__["HAVE_TE"] = False
    if module.__name__ == "megatron.core.tensor_parallel.random":
        module.__dict__.update(_get_cuda_rng_state=_rng_state, _set_cuda_rng_state=_set_rng_state)
        # It warns when the CPU generator is used in its region, where here it is the only one.
        logging.getLogger(module.__name__).setLevel(logging.ERROR)


class _AdaptingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _adapt(module)


class _AdaptingFinder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith("megatron.core"):
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _AdaptingLoader(spec.loader.name, spec.loader.path)
        return spec


def adapt_megatron() -> None:
    """Adapts the modules that are imported already, and those that will be."""
    sys.meta_path.insert(0, _AdaptingFinder())
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core"):
            _adapt(module)


def allow_overlapped_products() -> None:
    """A CPU runs torch's own plain forms of them: the collective, and then the product."""
    from torch.distributed import _symmetric_memory as torch_forms

    for name in "fused_all_gather_matmul", "fused_matmul_reduce_scatter":
        torch.library.impl(f"symm_mem::{name}", "cpu", getattr(torch_forms, f"_{name}_fallback"))


@cache
def sum_any_length_with_one_kernel() -> None:
    """Inductor compiles again past 4,096 rows, to sum them more finely. That suits fewer too."""
    from torch._inductor.codegen.cpp import CppKernel
    from torch._inductor.virtualized import V

    decide = CppKernel.need_use_acc_helper

    def without_a_guard(*arguments: Any, **named: Any) -> bool:
        with V.graph.sizevars.shape_env.suppress_guards():
            return decide(*arguments, **named)

    CppKernel.need_use_acc_helper = without_a_guard  # type: ignore[method-assign]


@contextmanager
def cuda_type_names() -> Iterator[None]:
    """The optimizers sort weights by `Tensor.type()`, a method that the stand-in cannot reach."""
    real = torch.Tensor.type

    def cuda_type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = real(tensor, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    torch.Tensor.type = cuda_type  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        del torch.Tensor.type  # the inherited method shows through again
