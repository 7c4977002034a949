"""The `perf/` metrics."""

import time

from nemo_vlm.data.loader import Step
from nemo_vlm.device.meters import matmul_flops, peak_memory_gb, synchronize
from nemo_vlm.models.model import Model
from nemo_vlm.parallel import waiting
from nemo_vlm.planning.costs import Costs, training_flops
from nemo_vlm.training.data_module import DataModule


class Speedometer:
    def __init__(self, model: Model, data: DataModule) -> None:
        self.model, self.data, self.costs = model, data, Costs(model.run.model)
        (self.peak_flops,) = waiting.summed([matmul_flops(model.setup.dtype)])
        self.restart()

    def restart(self) -> None:
        """After a step's validation and saving, which do not count."""
        self._started, self._waited = time.perf_counter(), self.data.waited_s
        if cache := self.model.bare_chunks[0].feature_cache:
            cache.hits.clear()

    def read(self, step: Step, tokens: int) -> dict[str, float]:
        synchronize()  # or the optimizer's work would be timed with the next step
        own = (self._flops(step), self.data.waited_s - self._waited, peak_memory_gb())
        flops, waits, memories = zip(*waiting.gather(own), strict=True)
        seconds = time.perf_counter() - self._started
        work = sum(flops) / self.model.run.strategy.ranks_per_replica
        return {
            "perf/step_s": seconds,
            "perf/tokens_per_s": tokens / seconds,
            "perf/data_wait_s": max(waits),
            "perf/peak_flops_share": work / seconds / self.peak_flops,
            "perf/peak_memory_gb": max(memories),
        }

    def _flops(self, step: Step) -> int:
        """The model's own: what was shared, cached or skipped is not counted, nor recomputing."""
        run, total = self.model.run, 0
        for pack in step.packs:
            lengths = pack.boundaries.query_lengths, pack.boundaries.key_lengths
            forward = self.costs.pack(pack.grids, *lengths, len(pack.targets))
            forward["decoder"] -= self.costs.last_mlp(len(pack.tokens) - len(pack.targets))
            total += training_flops(forward, run.trained_in_full, run.trained_parts)
        if cache := self.model.bare_chunks[0].feature_cache:
            spared = sum(map(self.costs.vision, cache.hits))
            total -= spared * run.strategy.ranks_per_replica  # no other stage knows of them
        return total
