"""The transformer layer of every part."""

from collections.abc import Callable
from typing import Any

# megatron-core would import these on first use: in each rank, not once before the ranks fork.
import megatron.core.transformer.moe.experts
import megatron.core.transformer.moe.moe_layer
import megatron.core.transformer.multi_token_prediction  # noqa: F401
import torch.nn.functional as F
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor, nn

from nemo_vlm.config.model import StackConfig
from nemo_vlm.nn.attention import Attention, Sight
from nemo_vlm.nn.mlp import MLP
from nemo_vlm.nn.norms import build_norm
from nemo_vlm.nn.setup import Setup


class Layer(TransformerLayer):
    """megatron-core's layer, with packed cross-attention, post-norm and an fp32 residual."""

    def __init__(
        self, stack: StackConfig, index: int, setup: Setup, context_width: int | None = None
    ) -> None:
        def norm() -> nn.Module:
            return build_norm(
                stack.hidden_size, stack.normalization, stack.layernorm_epsilon, setup
            )

        builders: dict[str, Callable[[], nn.Module]] = {
            "input_layernorm": norm,
            "self_attention": lambda: Attention(stack, setup),
            "pre_mlp_layernorm": norm,
            "mlp": lambda: MLP(stack, setup),
        }
        if context_width:
            builders["pre_cross_attn_layernorm"] = norm
            builders["cross_attention"] = lambda: Attention(stack, setup, context_width)
        groups = setup.groups
        super().__init__(
            setup.megatron_config(
                num_layers=stack.depth,
                hidden_size=stack.hidden_size,
                num_attention_heads=stack.num_attention_heads,
                hidden_dropout=stack.hidden_dropout,
            ),
            TransformerLayerSubmodules(**{name: _spec(build) for name, build in builders.items()}),
            layer_number=index + 1,
            pg_collection=ProcessGroupCollection(tp=groups.tensor, cp=groups.context, pp=None),
        )
        self.stack, self.index, self.crosses = stack, index, bool(context_width)

    def forward(
        self,
        hidden: Tensor,
        sight: Sight,
        context: tuple[Sight, Tensor] | None = None,
        keep: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """`[rows, width]` to the same. Only the rows that `keep` picks go through the MLP."""
        hidden = self._add(hidden, self.input_layernorm, self.self_attention, sight)
        if self.crosses:
            assert context is not None
            hidden = self._add(
                hidden, self.pre_cross_attn_layernorm, self.cross_attention, *context
            )
        return self._add(keep(hidden) if keep else hidden, self.pre_mlp_layernorm, self.mlp)

    def _add(self, hidden: Tensor, norm: Any, branch: nn.Module, *arguments: Any) -> Tensor:
        dtype = norm.weight.dtype
        post_norm = self.stack.transformer_block_type == "post_ln"
        update = branch(hidden.to(dtype) if post_norm else norm(hidden.to(dtype)), *arguments)
        residual = hidden.float() if self.stack.fp32_residual_connection else hidden
        hidden = residual + F.dropout(update, self.hidden_dropout, self.training)
        return norm(hidden.to(dtype)) if post_norm else hidden


def _spec(build: Callable[[], nn.Module]) -> type:
    """megatron-core builds a class with its own config; ours are made from a `StackConfig`."""
    return type("Spec", (), {"__new__": lambda _class, **_megatron_arguments: build()})
