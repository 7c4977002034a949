"""Renders scores and answers as an HTML page, with the answers that need attention first."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count

from nemo_vlm.config.progress import progress
from nemo_vlm.data.html import data_uri, stream_page
from nemo_vlm.evaluation.examples import ScoredExample

# Browsers cannot open a page of gigabytes, so later answers are shown as text only.
MAX_ANSWERS_WITH_IMAGES = 2000
THUMBNAIL_SIDE = 512

_TEMPLATE = """
<style>
.card { display: flex; flex-wrap: wrap; gap: 0 1.5rem; }
.card .pictures { flex: 0 1 24rem; }
.card .pictures:empty { display: none; }
.card img { min-width: 6rem; }
.card img:not(:only-child) { max-width: 48%; }
.card dl { flex: 1 1 20rem; margin: 0; min-width: 0; }
dt { font-weight: 600; margin-top: .6rem; }
dd { margin: 0; }
table + table { margin-top: 1.5rem; }
dd.turn { border-left: 3px solid var(--line); margin: .4rem 0; padding-left: .6rem; }
</style>
<p class="muted">{{ subject }}</p>
{% for table in tables %}
<table>
{% for name, values in table.items() %}
<tr><th>{{ name }}</th>{% for value in values %}<td class="number">{{ value }}</td>{% endfor %}</tr>
{% endfor %}
</table>
{% endfor %}
{% for heading, style, examples in sections if examples %}
<h2 class="{{ style }}">{{ heading }} ({{ examples | length }})</h2>
{% for (label, example, baseline), pictures in examples %}
<div class="card">
<div class="pictures">{% for uri in pictures %}<img src="{{ uri }}" alt="">{% endfor %}</div>
<dl>
<dd class="muted">{{ label }}</dd>
{% for name in (example.images + example.videos) | select %}
<dd class="muted text">{{ name }}</dd>
{% endfor %}
<dt>Question</dt><dd class="text">{{ example.question }}</dd>
<dt>Reference</dt>
{% for text in example.truth.references %}<dd class="text">{{ text }}</dd>{% endfor %}
{% for title, result in (("Answer", example), ("Baseline's answer", baseline)) if result %}
<dt>{{ title }}{{ " (cut off)" if result.answer.cut_off }}</dt>
{% for turn in result.answer.turns %}{% if not (loop.last and turn.role == "assistant") %}
<dd class="turn"><span class="muted">{{ turn.role }}</span><div class="text">{{ turn.text }}</div>
{% for uri in turn.images %}<img src="{{ uri }}" alt="">{% endfor %}</dd>
{% endif %}{% endfor %}
{% if result.answer.reward is none %}
<dd class="text {{ 'good' if result.right else 'bad' }}">{{ result.answer.prediction }}</dd>
{% else %}
<dd class="text">{{ result.answer.prediction }}</dd>
<dt>Reward</dt><dd>{{ "%.4g" | format(result.answer.reward) }}</dd>
{% for name, value in result.answer.rewards.items() if result.answer.rewards | length > 1 %}
<dd class="muted">{{ name }}: {{ "%.4g" | format(value) }}</dd>
{% endfor %}
{% endif %}
{% if result.answer.confidence is not none %}
<dd class="muted">Confidence {{ "%.3f" | format(result.answer.confidence) }}
{%- for path, confidence in result.answer.field_confidence.items() %}
· {{ path }} {{ "%.3f" | format(confidence) }}
{%- endfor %}</dd>
{% endif %}
{% endfor %}
</dl>
</div>
{% endfor %}
{% endfor %}
"""


# The record's file and line, the model's example, and the baseline's example.
Card = tuple[str, ScoredExample, ScoredExample | None]
Table = Mapping[str, Sequence[str]]  # the formatted cells of each row, by its heading


def answers_page(
    subject: str,
    scores: Mapping[str, str],
    examples: Sequence[tuple[str, ScoredExample]],
    more_tables: Sequence[Table] = (),
) -> Iterator[str]:
    """Yields the HTML of one model's evaluation, with the wrong answers first.

    Args:
        subject: A sentence that names the model and the data.
        scores: Each metric's formatted score.
        examples: Pairs of a label, which names the record's file and line, and an example.
        more_tables: Tables to show below the scores.
    """
    cards: list[Card] = [(label, example, None) for label, example in examples]
    sections = [
        ("Wrong", "bad", [card for card in cards if not card[1].right]),
        ("Right", "good", [card for card in cards if card[1].right]),
    ]
    return _render(
        subject, [{name: [value] for name, value in scores.items()}, *more_tables], sections
    )


def samples_page(subject: str, examples: Sequence[tuple[str, ScoredExample]]) -> Iterator[str]:
    """Yields the HTML for a few labelled answers of a training run, in the given order."""
    return _render(
        subject, [], [("Answers", "", [(label, example, None) for label, example in examples])]
    )


def comparison_page(
    subject: str,
    scores: Table,
    cards: Sequence[tuple[Card, float]],
    more_tables: Sequence[Table] = (),
) -> Iterator[str]:
    """Yields the HTML that compares a model with a baseline, with the largest changes first.

    Args:
        subject: A sentence that names the models and the data.
        scores: The formatted cells of each row of the score table.
        cards: Pairs of a card and its gain, which is positive if the model beats the baseline.
        more_tables: Tables to show below the scores.
    """
    ordered = sorted(cards, key=lambda pair: -abs(pair[1]))
    same = [card for card, gain in ordered if not gain]
    sections = [
        ("Worse", "bad", [card for card, gain in ordered if gain < 0]),
        ("Better", "good", [card for card, gain in ordered if gain > 0]),
        ("Wrong in both", "bad", [card for card in same if not card[1].right]),
        ("Right in both", "good", [card for card in same if card[1].right]),
    ]
    return _render(subject, [scores, *more_tables], sections)


def _render(
    subject: str, tables: Sequence[Table], sections: list[tuple[str, str, list[Card]]]
) -> Iterator[str]:
    """Yields the page's HTML. Each section is a heading, a CSS class and a list of cards."""
    total, positions = sum(len(cards) for *_, cards in sections), count()
    if total > MAX_ANSWERS_WITH_IMAGES:
        subject += f" Only the first {MAX_ANSWERS_WITH_IMAGES:,} answers below have their pictures."
    with progress("Drawing the page", min(total, MAX_ANSWERS_WITH_IMAGES), "answers") as advance:

        def thumbnail_uris(example: ScoredExample) -> Iterator[str]:
            if next(positions) < MAX_ANSWERS_WITH_IMAGES:
                yield from map(data_uri, example.thumbnails(THUMBNAIL_SIDE))
                advance(1)

        rendered_sections = [
            (heading, style, [(card, thumbnail_uris(card[1])) for card in cards])
            for heading, style, cards in sections
        ]
        values = {"subject": subject, "tables": tables, "sections": rendered_sections}
        yield from stream_page("Evaluation", _TEMPLATE, **values)
