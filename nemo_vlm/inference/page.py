"""Renders an evaluation as an HTML page: its scores, then its answers, the wrong ones first."""

from collections.abc import Iterator, Mapping, Sequence

from nemo_vlm.config.progress import progress
from nemo_vlm.data.html import data_uri, render_page
from nemo_vlm.inference.examples import Example

WITH_PICTURES = 2000  # a browser gives up on a page of gigabytes; later answers show as text
PICTURE_SIDE = 512

_BODY = """
<style>
.card { display: flex; flex-wrap: wrap; gap: 0 1.5rem; }
.card .pictures { flex: 0 1 24rem; }
.card .pictures:empty { display: none; }
.card img { min-width: 6rem; }
.card img:not(:only-child) { max-width: 48%; }
.card dl { flex: 1 1 20rem; margin: 0; min-width: 0; }
dt { font-weight: 600; margin-top: .6rem; }
dd { margin: 0; }
</style>
<p class="muted">{{ subject }}</p>
<table>
{% for name, value in scores.items() %}
<tr><th>{{ name }}</th><td class="number">{{ value }}</td></tr>
{% endfor %}
</table>
{% for heading, style, examples in sections if examples %}
<h2 class="{{ style }}">{{ heading }} ({{ examples | length }})</h2>
{% for example, label, pictures in examples %}
<div class="card">
<div class="pictures">{% for uri in pictures %}<img src="{{ uri }}" alt="">{% endfor %}</div>
<dl>
<dd class="muted">{{ label }}</dd>
{% for name in (example.images + example.videos) | select %}
<dd class="muted text">{{ name }}</dd>
{% endfor %}
<dt>Question</dt><dd class="text">{{ example.question }}</dd>
<dt>Reference</dt><dd class="text">{{ example.answer.reference }}</dd>
<dt>Answer{{ " (cut off)" if example.answer.cut_off }}</dt>
<dd class="text {{ style }}">{{ example.answer.prediction }}</dd>
</dl>
</div>
{% endfor %}
{% endfor %}
"""


def answers_page(
    subject: str, scores: Mapping[str, str], examples: Sequence[tuple[str, Example]]
) -> str:
    """Returns the page's HTML. Each example comes with a label that says where its record is."""
    wrong: list[object] = []
    right: list[object] = []
    if len(examples) > WITH_PICTURES:
        subject += f" Only the first {WITH_PICTURES:,} answers below have their pictures."
    with progress("Drawing the page", min(len(examples), WITH_PICTURES), "answers") as advance:

        def pictures(example: Example) -> Iterator[str]:
            yield from map(data_uri, example.pictures(PICTURE_SIDE))
            advance(1)

        for place, (label, example) in enumerate(sorted(examples, key=lambda pair: pair[1].right)):
            shown = pictures(example) if place < WITH_PICTURES else ()
            (right if example.right else wrong).append((example, label, shown))
        sections = [("Wrong", "bad", wrong), ("Right", "good", right)]
        return render_page("Evaluation", _BODY, subject=subject, scores=scores, sections=sections)
