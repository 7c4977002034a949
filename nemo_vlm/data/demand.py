"""Sizes a run's data for planning, from its index and a few samples. It decodes no pixels."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from nemo_vlm.config.errors import require
from nemo_vlm.config.run import RunConfig
from nemo_vlm.data.conversation import BadSample
from nemo_vlm.data.dataset import open_datasets
from nemo_vlm.data.encoder import Encoder
from nemo_vlm.data.packing import KEYS_PER_TOKEN, shares_prefixes
from nemo_vlm.planning.demand import Demand, Example
from nemo_vlm.planning.stages import Workload

_TYPICAL = 32
_LARGEST = 16


def measure_demand(config: RunConfig, encoder: Encoder) -> Demand:
    dataset, _ = open_datasets(config, encoder)
    tokens, patches = dataset.tokens.copy(), dataset.patches

    def examples(indexes: Iterable[int]) -> tuple[Example, ...]:
        """The index only estimates a text's length, so these samples correct it."""
        found = []
        for index in sorted(set(map(int, indexes))):
            with suppress(BadSample):  # training would skip it too
                sample = encoder.encode(dataset[index])
                tokens[index] = len(sample)
                cuts = tuple(view.cut for view in sample.views)
                found.append(Example(len(sample), len(sample.targets), cuts))
        return tuple(found)

    largest = examples([*np.argsort(tokens)[-_LARGEST:], int(patches.argmax())])
    typical = examples(np.arange(_TYPICAL) * len(dataset) // _TYPICAL)
    require(bool(typical), "data.train's samples cannot be read. nemo-vlm-check-data says why.")
    gathers = config.data.group_by_media and shares_prefixes(config, training=True)
    return Demand(
        tokens=np.sort(tokens)[::-1],
        patches=np.sort(patches)[::-1],
        density=float((patches / tokens).max()),
        workload=Workload(float(patches.mean()), float(dataset.tokens.mean())),  # as in training
        typical=typical,
        largest=largest,
        keys_per_token=KEYS_PER_TOKEN if gathers else 1,
    )
