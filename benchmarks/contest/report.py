"""Turns the trials into a Markdown table and a chart."""

import math
from dataclasses import dataclass
from html import escape
from statistics import median
from typing import Any

from contest.workloads import WORKLOADS

OURS = "nemo-vlm"
Trial = dict[str, Any]
# Relative. Random weights give much the same loss for any input, so gradients are compared too.
_TOLERANCES = {
    "losses": {"32": 1e-4, "bf16-mixed": 2e-2},
    "grad_norms": {"32": 1e-4, "bf16-mixed": 5e-2},
}


@dataclass(frozen=True)
class Entry:
    """One trainer's repeats of one workload."""

    trials: list[Trial]

    @property
    def name(self) -> str:
        return _name(self.trials[0])

    @property
    def is_ours(self) -> bool:
        return self.trials[0]["trainer"] == OURS

    def rates(self, amount: str) -> list[float]:
        """Per second in each trial, without its warm-up step."""
        return [sum(trial[amount][1:]) / sum(trial["seconds"][1:]) for trial in self.trials]

    @property
    def speed(self) -> float:
        return median(self.rates("tokens"))

    def errors(self, reference: "Entry") -> dict[str, float]:
        """The largest relative ones, of the losses and of the gradients' norms."""
        expected = {kind: reference.trials[0][kind] for kind in _TOLERANCES}
        if self.trials[0]["lora"]:  # new adapters start from different random numbers
            expected = {"losses": expected["losses"][:1]}
        return {
            kind: max(
                _error(*pair) for t in self.trials for pair in zip(t[kind], wanted, strict=False)
            )
            for kind, wanted in expected.items()
        }


def _error(found: float, wanted: float) -> float:
    error = abs(found / wanted - 1)
    return math.inf if math.isnan(error) else error


def _name(trial: Trial) -> str:
    if trial["trainer"] == OURS:
        return " ".join([OURS, *trial["overrides"]])
    flash = ", flash attention" if "flash" in trial["attention"] else ""
    return f"{trial['trainer']}, micro-batch {trial['micro_batch']}{flash}"


def standings(trials: list[Trial]) -> dict[str, list[Entry]]:
    """By workload, ours first: each trainer's latest trials under the latest conditions."""
    found = {}
    for workload in WORKLOADS:
        own = [trial for trial in trials if trial["workload"] == workload]
        latest: dict[tuple[bool, str], list[Trial]] = {}
        for trial in own:
            if trial["conditions"] == own[-1]["conditions"]:
                key = trial["trainer"] != OURS, _name(trial)
                same = [each for each in latest.get(key, []) if each["began"] == trial["began"]]
                latest[key] = [*same, trial]
        if latest:
            found[workload] = [Entry(latest[key]) for key in sorted(latest)]
    return found


def disagreements(results: dict[str, list[Entry]]) -> list[str]:
    return [
        f"{workload}: the {kind} of {entry.name} are {error:.1e} from those of {entries[0].name}"
        for workload, entries in results.items()
        for entry in entries
        for kind, error in entry.errors(entries[0]).items()
        if error > _TOLERANCES[kind][entry.trials[0]["conditions"]["precision"]]
    ]


def table(results: dict[str, list[Entry]]) -> str:
    lines = [
        "| Work | Trainer | Tokens/s, median (range; runs) | Against the best peer "
        "| Peak memory | Share of peak | Loss, gradient norm differ by |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    for workload, entries in results.items():
        peak = max(trial["peak_flops"] for entry in entries for trial in entry.trials)
        for entry in entries:
            rates, ratio, first = entry.rates("tokens"), _ratio(entry, entries), entry is entries[0]
            cells = [
                WORKLOADS[workload].title if first else "",
                entry.name,
                f"{entry.speed:,.0f} ({min(rates):,.0f}–{max(rates):,.0f}; {len(rates)})",
                f"{ratio:.2f}×" if ratio else "",
                f"{median(trial['memory_gb'] for trial in entry.trials):.2f} GB",
                f"{median(entry.rates('flops')) / peak:.0%}",
                "" if first else ", ".join(f"{e:.0e}" for e in entry.errors(entries[0]).values()),
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def chart(results: dict[str, list[Entry]]) -> str:
    """A bar for each trainer at its best, as a multiple of the best peer's speed."""
    left, span, row = 200, 360, 22
    ratios = [_ratio(entry, entries) for entries in results.values() for entry in entries]
    scale = span / max([1.0, *ratios])
    shapes, y = [], 6
    for workload, entries in results.items():
        y += row
        title = escape(WORKLOADS[workload].title)
        shapes.append(f'<text x="12" y="{y - 6}" font-weight="bold">{title}</text>')
        by_speed = sorted(entries, key=lambda entry: entry.speed)
        best = {entry.trials[0]["trainer"]: entry for entry in by_speed}
        for entry in (entry for entry in entries if entry.is_ours or entry in best.values()):
            if ratio := _ratio(entry, entries):
                colour = "#2a7de1" if entry.is_ours else "#aab2bd"
                name = escape(entry.name)
                width, label = ratio * scale, f"{ratio:.2f}× ({entry.speed:,.0f} tokens/s)"
                shapes += [
                    f'<text x="{left - 8}" y="{y + 13}" text-anchor="end">{name}</text>',
                    f'<rect x="{left}" y="{y}" width="{width:.1f}" height="17" fill="{colour}"/>',
                    f'<text x="{left + width + 6:.1f}" y="{y + 13}">{label}</text>',
                ]
                y += row
        y += 6
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{left + span + 160}" height="{y}" '
            'font-family="sans-serif" font-size="12" fill="#222">',
            "<title>Training speed against the best peer</title>",
            '<rect width="100%" height="100%" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _ratio(entry: Entry, entries: list[Entry]) -> float:
    """0 until a peer has run."""
    peers = [other.speed for other in entries if not other.is_ours]
    return entry.speed / max(peers) if peers else 0.0
