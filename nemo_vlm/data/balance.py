"""Spreads a step's samples over ranks so that the busiest has as little work as we can find."""

import heapq

import numpy as np
from numpy.typing import NDArray

from nemo_vlm.data.pack import Ints

Floats = NDArray[np.float64]

CLOSE_ENOUGH = 1.005  # times the mean; the costs are estimates


def balance(costs: NDArray, shared_costs: NDArray, groups: NDArray, ranks: int) -> Ints:
    """Each sample's rank. Samples of one group on one rank pay their shared cost only once."""
    plan = _Plan(costs.astype(np.float64), shared_costs.astype(np.float64), groups, ranks)
    for _ in range(8 * ranks):
        busiest = int(plan.loads.argmax())
        if plan.loads[busiest] <= CLOSE_ENOUGH * plan.loads.mean():
            break
        if not plan.trade(busiest) and not plan.divide(busiest):
            break
    owners = np.empty(len(costs), dtype=np.int64)
    for members, rank in zip(plan.bundles, plan.owners, strict=True):
        owners[members] = rank
    return owners


class _Plan:
    """Bundles of samples that share their media, dealt out heaviest first to the idlest rank."""

    def __init__(self, costs: Floats, shared: Floats, groups: NDArray, ranks: int) -> None:
        self._own, self._shared = (costs - shared).tolist(), shared.tolist()
        bundles: dict[tuple[bool, int], list[int]] = {}
        for sample, group in enumerate(groups.tolist()):
            key = (True, group) if self._shared[sample] else (False, sample)
            bundles.setdefault(key, []).append(sample)
        self.bundles = sorted(bundles.values(), key=self._cost, reverse=True)
        self.costs = np.array([self._cost(members) for members in self.bundles])
        self.owners = np.empty(len(self.bundles), dtype=np.int64)
        idlest = [(0.0, rank) for rank in range(ranks)]
        for bundle, cost in enumerate(self.costs.tolist()):
            load, self.owners[bundle] = idlest[0]
            heapq.heapreplace(idlest, (load + cost, idlest[0][1]))
        self.loads = np.bincount(self.owners, self.costs, ranks)

    def trade(self, busiest: int) -> bool:
        """Gives one of this rank's bundles away, or swaps it for a lighter one, if that helps."""
        mine = np.flatnonzero(self.owners == busiest)
        # The last offer is nothing in return, from the idlest rank.
        offers, partners = np.append(self.costs, 0), np.append(self.owners, self.loads.argmin())
        moved = self.costs[mine, None] - offers
        gains = np.minimum(moved, self.loads[busiest] - self.loads[partners] - moved)
        given, taken = np.unravel_index(gains.argmax(), gains.shape)
        if gains[given, taken] <= 1e-6 * self.loads[busiest]:
            return False
        self.owners[mine[given]] = partners[taken]
        if taken < len(self.owners):
            self.owners[taken] = busiest
        self.loads = np.bincount(self.owners, self.costs, len(self.loads))
        return True

    def divide(self, busiest: int) -> bool:
        """Gives the idlest rank part of a bundle, if that helps though both then pay its media."""
        idlest = int(self.loads.argmin())
        best, choice = self.loads[busiest], None
        for bundle in np.flatnonzero(self.owners == busiest):
            members, moved = self.bundles[bundle], 0.0
            for count, sample in enumerate(members[:-1], start=1):
                moved += self._own[sample]
                taker = self.loads[idlest] + self._shared[sample] + moved
                if (peak := max(self.loads[busiest] - moved, taker)) < best:
                    best, choice = peak, (bundle, members[:count], members[count:])
        if choice is None:
            return False
        bundle, given, kept = choice
        self.bundles[bundle], self.costs[bundle] = kept, self._cost(kept)
        self.bundles.append(given)
        self.costs = np.append(self.costs, self._cost(given))
        self.owners = np.append(self.owners, idlest)
        self.loads = np.bincount(self.owners, self.costs, len(self.loads))
        return True

    def _cost(self, members: list[int]) -> float:
        return max(self._shared[i] for i in members) + sum(self._own[i] for i in members)
