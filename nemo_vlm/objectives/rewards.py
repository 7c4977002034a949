"""Scores sampled answers with the built-in rewards, and with users' functions in TRL's form."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.objective import BUILT_IN_REWARDS, GRPOConfig
from nemo_vlm.config.user_code import as_score, import_target
from nemo_vlm.data.sample import Sample
from nemo_vlm.inference import metrics

_TAGGED = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
_NUMBER = re.compile(
    r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:[eE][-+]?\d+)?"
)


class Group(NamedTuple):
    """Holds one prompt and the answers that were sampled for it."""

    place: str  # its file and line
    prompt: Sample
    texts: list[str]
    ids: list[list[int]]


class Rewards:
    def __init__(self, settings: GRPOConfig) -> None:
        self.settings = settings
        self._own = {name: _function(name) for name in settings.own_rewards}

    def __call__(self, groups: Sequence[Group]) -> NDArray[np.float64]:
        """Returns `[groups, answers, rewards]`, with NaN where a reward does not apply."""
        by_reward = [
            self._call_own(name, groups) if name in self._own else self._built_in(name, groups)
            for name in self.settings.rewards
        ]
        return np.array(by_reward, dtype=float).T.reshape(len(groups), -1, len(by_reward))

    def _built_in(self, name: str, groups: Sequence[Group]) -> list[float | None]:
        settings = self.settings
        if name == "format":
            pattern = re.compile(settings.pattern or "", re.DOTALL)
            return [float(bool(pattern.fullmatch(text))) for g in groups for text in g.texts]
        scorers: dict[str, Callable[[str, str], float | None]] = {
            "exact_match": metrics.exact_match,
            "number": lambda given, truth: _number(given, truth, settings.tolerance or 0),
            "json_fields": _json_fields,
            "box_overlap": _box_overlap,
        }
        return [
            scorers[name](_final(text), _final(group.prompt.reference or ""))
            for group in groups
            for text in group.texts
        ]

    def _call_own(self, name: str, groups: Sequence[Group]) -> list[float | None]:
        function = self._own[name]
        owners = [group for group in groups for _ in group.texts]
        try:
            values = list(function(**_arguments(function, groups)))
        except Exception as error:
            for group in groups if len(groups) > 1 else ():  # one at a time, to name the sample
                self._call_own(name, [group])
            where = groups[0].place + " and the others of its step" * (len(groups) > 1)
            raise UserError(
                f"The reward {name} raised {type(error).__name__}: {error!s:.300} on {where}. Mend "
                "it, or have it return None for such an answer."
            ) from None
        require(
            len(values) == len(owners),
            f"The reward {name} returned {len(values)} values for {len(owners)} completions, the "
            f"first of {groups[0].place}. It must return a list with one for each.",
        )
        return [
            as_score(value, f"The reward {name}", group.place)
            for value, group in zip(values, owners, strict=True)
        ]


def _function(name: str) -> Callable[..., Any]:
    advice = f"The built-in rewards are {', '.join(BUILT_IN_REWARDS)}."
    function = import_target(name, f"objective.rewards: {name}", advice)
    require(callable(function), f"objective.rewards: {name} is not a function.")
    return function


def _arguments(function: Callable[..., Any], groups: Sequence[Group]) -> dict[str, list[Any]]:
    """Returns what the function takes. A column that a record lacks is None."""
    rows = [
        group.prompt.fields["columns"]
        | {
            "prompts": group.prompt.fields["prompt"],
            "completions": [{"role": "assistant", "content": text}],
            "completion_ids": list(ids),
        }
        for group in groups
        for text, ids in zip(group.texts, group.ids, strict=True)
    ]
    names = {name for row in rows for name in row}
    parameters = inspect.signature(function).parameters.values()
    named = [
        each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    ]
    if not any(each.kind == each.VAR_KEYWORD for each in parameters):
        names &= {each.name for each in named}
    names |= {each.name for each in named if each.default is each.empty}
    return {name: [row.get(name) for row in rows] for name in names}


def _final(text: str) -> str:
    """Returns what follows any reasoning, or what is in its last <answer> tags."""
    text = metrics.conclusion(text)
    return [text, *_TAGGED.findall(text)][-1].strip()


def _number(given: str, truth: str, tolerance: float) -> float | None:
    ours, wanted = ([float(n.replace(",", "")) for n in _NUMBER.findall(t)] for t in (given, truth))
    if not wanted:
        return None
    return float(bool(ours) and abs(ours[-1] - wanted[-1]) <= tolerance * abs(wanted[-1]))


def _json_fields(given: str, truth: str) -> float | None:
    if metrics.parse_json(truth) is None:
        return None
    scores = metrics.json_scores([(given, truth)])
    return scores.get("field_f1", scores["json_parse_rate"])  # the first is missing if both are {}


def _box_overlap(given: str, truth: str) -> float | None:
    if not (wanted := metrics.parse_boxes(truth)):
        return None
    ours = metrics.parse_boxes(given)
    return sum(metrics.paired_overlaps(ours, wanted)) / max(len(ours), len(wanted))
