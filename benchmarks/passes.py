"""What does a layer do outside its products and attention, plain and compiled? It needs no GPU.

    python benchmarks/passes.py model=qwen3_vl_2b model.pretrained=null

It counts the kernels of a forward and a backward pass in bf16, and the bytes of the tensors that
each one reads and writes. A view moves nothing. A compiled kernel counts as its arguments' bytes.
"""

import argparse
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._inductor.async_compile import AsyncCompile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nemo_vlm.config.model import StackConfig
from nemo_vlm.data.pack import Boundaries
from nemo_vlm.nn import attention
from nemo_vlm.nn.compiled import prepare_compiler
from nemo_vlm.nn.layer import Layer
from nemo_vlm.nn.rotary import Rotation
from nemo_vlm.nn.setup import ModelSetup
from nemo_vlm.resolve import load_config

_PRODUCTS = ("mm", "addmm", "addmm_")
_FREE = ("empty", "new_empty", "_unsafe_view", "_reinterpret_tensor")


class Count(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.kernels: Counter[str] = Counter()
        self.bytes = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch would not run compiled code under this mode

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        if name in _PRODUCTS:  # neither counted nor computed, as a CPU's bf16 is slow
            return (
                args[0]
                if name == "addmm_"
                else args[-1].new_zeros(len(args[-2]), args[-1].shape[1])
            )
        if (
            name == "add_"
            and args[0].ndim == 2
            and args[0].dtype == torch.float32
            and getattr(args[1], "dtype", None) == torch.bfloat16
        ):
            return args[0]  # a weight's gradient, which a GPU adds inside its product
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view and not name.startswith(_FREE):
            read = [t for t in tree_leaves(args) if isinstance(t, Tensor)]
            self.add(name, [*read, *tree_leaves(result)])
        return result

    def add(self, name: str, tensors: list[Any]) -> None:
        self.kernels[name] += 1
        self.bytes += sum(t.nbytes for t in tensors if isinstance(t, Tensor))


class _NoAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.shapes = [tensor.shape for tensor in inputs]
        return inputs[0].new_empty(ctx.shapes[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(gradient.new_empty(shape) for shape in ctx.shapes)


def count_compiled_kernels(counts: list[Count]) -> None:
    """They are called directly, and not through torch's dispatcher."""
    load = AsyncCompile.cpp_pybinding

    def counting(self: Any, types: list[str], source: str) -> Any:
        kernel = load(self, types, source)

        def run(*arguments: Any) -> None:
            counts[-1].add("compiled", list(arguments))
            (kernel.result() if hasattr(kernel, "result") else kernel)(*arguments)

        return run

    AsyncCompile.cpp_pybinding = counting


def measure(stack: StackConfig, rows: int, compiles: bool, counts: list[Count]) -> Count:
    layer = Layer(stack, 0, ModelSetup(dtype=torch.bfloat16, compiles=compiles))
    for weight in layer.parameters():
        weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    rotation = Rotation.of(torch.zeros(rows, 1), np.ones(stack.head_size // 2))
    metadata = attention.AttentionMetadata(Boundaries.of([rows]), rotation)
    hidden = torch.zeros(rows, stack.hidden_size, dtype=torch.bfloat16, requires_grad=True)
    for _ in range(2):  # the first compiles
        counts.append(Count())
        hidden.grad = None
        layer.zero_grad()
        with counts[-1]:
            layer(hidden, metadata).backward(hidden.detach())
    return counts[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--rows", type=int, default=1024)
    parser.add_argument("--kernels", action="store_true", help="also list them by name")
    arguments = parser.parse_args()
    config, counts = load_config(arguments.overrides, "plan"), []
    prepare_compiler(config.cache_dir)
    count_compiled_kernels(counts)
    attention.attend = lambda query, key, value, *_, **__: _NoAttention.apply(query, key, value)
    print("| Layer | Kernels, plain | compiled | MB, plain | compiled |\n|---|--:|--:|--:|--:|")
    for part, stack in config.model.stacks.items():
        both = [measure(stack, arguments.rows, compiles, counts) for compiles in (False, True)]
        cells = [c.kernels.total() for c in both] + [round(c.bytes / 1e6) for c in both]
        print(f"| {part} | {' | '.join(map(str, cells))} |")
        if arguments.kernels:
            print(*(dict(count.kernels) for count in both), sep="\n")


if __name__ == "__main__":
    main()
