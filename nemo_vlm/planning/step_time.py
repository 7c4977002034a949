"""Estimates a step's time from compute, communication and pipeline bubbles, to rank layouts."""

from collections import Counter
from dataclasses import dataclass

from nemo_vlm.config.layers import LayerSpec
from nemo_vlm.config.parts import Part
from nemo_vlm.config.run import RunConfig, TrainerConfig
from nemo_vlm.planning.activations import has_gradient
from nemo_vlm.planning.flops import FlopCounter, layer_flops
from nemo_vlm.planning.layers import element_bytes
from nemo_vlm.planning.parameters import ParameterCounts, replicated_parameters
from nemo_vlm.planning.recompute import layer_groups
from nemo_vlm.planning.sample_sizes import SampleSizes, samples_per_replica
from nemo_vlm.planning.stages import Chunk


@dataclass(frozen=True)
class HardwareSpeeds:
    """A GPU's sustained TFLOP/s, and its bandwidth within a node and between nodes."""

    tflops: float
    node_gb_per_s: float
    network_gb_per_s: float


class StepTimer:
    """Estimates step times for many layouts, from the mean sample's FLOPs computed once."""

    def __init__(
        self, config: RunConfig, sample_sizes: SampleSizes, speeds: HardwareSpeeds
    ) -> None:
        self.sample_sizes, self.speeds = sample_sizes, speeds
        model, costs, examples = config.model, FlopCounter(config.model), sample_sizes.typical
        grids = [transform.grid for example in examples for transform in example.transforms]
        count = len(examples)
        self.rows: dict[Part, float] = {
            "vision": sum(example.patches for example in examples) / count,
            "decoder": sum(example.tokens for example in examples) / count,
        }
        self.layers: dict[Part, list[float]] = {
            "vision": [
                sum(costs.vision_layer(grid, index) for grid in grids) / count
                for index in range(model.vision.depth)
            ],
            "decoder": [
                sum(costs.decoder_layer(example.tokens, index) for example in examples) / count
                for index in range(model.decoder.depth)
            ],
        }
        self._per_token = {
            part: [token for token, _ in layer_flops(model.stacks[part])] for part in self.layers
        }
        self.connector = sum(map(costs.connector, grids)) / count
        self.head = sum(costs.output_head(example.labels) for example in examples) / count

    def seconds(
        self, config: RunConfig, chunks: list[Chunk], parameters: list[ParameterCounts]
    ) -> float:
        """Returns one step's time, given the results of `plan_stages` and `stage_parameters`."""
        num_stages = config.strategy.pipeline_model_parallel_size
        work = [
            sum(self._chunk_seconds(config, chunk) for chunk in chunks[stage::num_stages])
            for stage in range(num_stages)
        ]
        # The busiest stage is never idle once the first pack has filled the pipeline.
        passes_per_stage = self.sample_sizes.usual_packs(config) * len(chunks) / num_stages
        pipeline = samples_per_replica(config) * (
            max(work) + (sum(work) - max(work)) / passes_per_stage
        )
        return pipeline + max(self._gradient_sync_seconds(config, stage) for stage in parameters)

    def _chunk_seconds(self, config: RunConfig, chunk: Chunk) -> float:
        """Returns the time that one chunk spends on one sample, forward and backward."""
        strategy, seconds = config.strategy, 0.0
        flops = chunk.has_connector * self.connector * _passes(config, "connector")
        flops += chunk.is_last * self.head * _passes(config, "decoder")
        for part, layers in self.layers.items():
            stack, backward = config.model.stacks[part], has_gradient(config.trained_parts, part)
            selective = backward and stack.recompute_granularity == "selective"
            for group, recomputed in layer_groups(stack, getattr(chunk, part)):
                runs_again, span = recomputed and backward, slice(group.start, group.stop)
                forward = sum(layers[span])
                attention = forward - self.rows[part] * sum(self._per_token[part][span])
                flops += forward * (_passes(config, part) + runs_again) + attention * selective
                for layer, count in Counter(stack.layers[span]).items():
                    comm_seconds = self._layer_comm_seconds(config, part, layer)
                    seconds += count * (1 + backward + runs_again) * comm_seconds
        num_ranks = strategy.tensor_model_parallel_size * strategy.context_parallel_size
        return seconds + flops / num_ranks / (self.speeds.tflops * 1e12)

    def _layer_comm_seconds(self, config: RunConfig, part: Part, layer: LayerSpec) -> float:
        """Returns the time of a layer's tensor-, context- and expert-parallel communication."""
        strategy, mixer = config.strategy, layer.mixer
        tensor, context = strategy.tensor_model_parallel_size, strategy.context_parallel_size
        column_bytes = self.rows[part] / context * element_bytes(config.trainer.precision, "cuda")
        tp_seconds = self._transfer_seconds(
            config.trainer, 4 * column_bytes * mixer.stack.hidden_size, tensor, 1
        )
        cp_seconds = self._transfer_seconds(
            config.trainer,
            column_bytes * mixer.cp_elements_per_token(tensor, context),
            context,
            tensor,
        )
        routed_bytes = column_bytes / tensor * layer.feed_forward.ep_elements_per_token()
        return (
            tp_seconds
            + cp_seconds
            + self._transfer_seconds(
                config.trainer, routed_bytes, strategy.expert_model_parallel_size, 1
            )
        )

    def _gradient_sync_seconds(self, config: RunConfig, counts: ParameterCounts) -> float:
        """Returns the time of the gradient reduce-scatter and the all-gather that follows it.

        The distributed optimizer all-gathers weights. The plain one all-gathers fp32 gradients.
        """
        strategy, ranks = config.strategy, config.trainer.world_size
        if strategy.fsdp:  # each pack gathers the weights twice, and reduces its gradients
            size = 2 * counts.held * element_bytes(config.trainer.precision, "cuda")
            size = (size + 4 * counts.trained) * ranks * self.sample_sizes.usual_packs(config)
            return self._transfer_seconds(config.trainer, size, ranks, 1)
        gathered = (
            element_bytes(config.trainer.precision, "cuda")
            if strategy.use_distributed_optimizer
            else 4
        )
        strides = strategy.tensor_model_parallel_size, strategy.expert_model_parallel_size
        return sum(
            self._transfer_seconds(config.trainer, trained * (4 + gathered), ranks, stride)
            for (trained, ranks), stride in zip(
                replicated_parameters(config, counts), strides, strict=True
            )
        )

    def _transfer_seconds(
        self, trainer: TrainerConfig, size: float, ranks: int, stride: int
    ) -> float:
        """Returns the time of a collective on `size` bytes among ranks that are `stride` apart.

        Each rank sends everything except its own share.
        """
        in_node = ranks * stride <= trainer.devices
        speed = self.speeds.node_gb_per_s if in_node else self.speeds.network_gb_per_s
        return size * (ranks - 1) / ranks / (speed * 1e9)


def _passes(config: RunConfig, part: Part) -> int:
    """Returns a part's training cost as a multiple of its forward pass."""
    return 1 + has_gradient(config.trained_parts, part) + (part in config.trained_in_full)
