"""Renders an HTML page of samples as the model will see them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageDraw

from nemo_vlm.config.run import DataConfig
from nemo_vlm.data.check import report
from nemo_vlm.data.check.survey import ScanResult
from nemo_vlm.data.conversation import Box, Conversation, SampleError
from nemo_vlm.data.encoding.encoder import SampleEncoder
from nemo_vlm.data.encoding.sample import Sample, VisionInput
from nemo_vlm.data.html import data_uri, render_page

_BAD_SAMPLES_SHOWN = 200
_FRAMES_SHOWN = 8
_DRAWS_SHOWN = 3
_BOX_COLOUR = (255, 0, 64)

_BODY = """
<p class="{{ 'bad' if bad_samples or not usable else 'good' }}"><strong>{{ verdict }}</strong></p>
<ul>{% for remark in remarks %}<li style="white-space: pre-line">{{ remark }}</li>{% endfor %}</ul>
<table>
{% for row in table %}{% set cell = "th" if loop.first else "td" %}
<tr><th>{{ row[0] }}</th>
{% for figure in row[1:] %}<{{ cell }} class="number">{{ figure }}</{{ cell }}>{% endfor %}</tr>
{% endfor %}
</table>
{% if bad_samples %}
<h2>Bad samples</h2>
<table>
{% for bad in bad_samples %}
<tr><td class="muted">{{ bad.file }}:{{ bad.line }}</td>
<td class="text bad">{{ bad.cause }}</td></tr>
{% endfor %}
</table>
{% if more %}<p>And {{ more }} more, which the command printed.</p>{% endif %}
{% endif %}
{% if samples %}
<h2>Samples</h2>
<p>Images are shown as the vision encoder receives them, with any boxes drawn on top.
The model learns to write the <mark>highlighted</mark> tokens.</p>
{% endif %}
{% for sample in samples %}
<div class="card">
<div class="muted">{{ sample.location.file }}:{{ sample.location.line }} &middot;
{{ sample.tokens }} tokens, {{ sample.supervised }} supervised</div>
{% for title, pictures in sample.views %}
{% if title %}<div class="muted">{{ title }}</div>{% endif %}
<div class="pictures">
{% for picture in pictures %}
<div><img src="{{ picture.uri }}" width="{{ picture.width }}" alt="{{ picture.caption }}"
{% if picture.enlarged %}style="image-rendering: pixelated"{% endif %}>
<div class="muted">{{ picture.caption }}</div></div>
{% endfor %}
</div>
{% endfor %}
{% for title, runs in sample.sides %}
{% if title %}<div class="muted">{{ title }}</div>{% endif %}
<div class="text">{% for kind, text in runs -%}
{% if kind == "supervised" %}<mark>{{ text }}</mark>
{%- elif kind == "visual" %}<span class="good">[{{ text }}]</span>
{%- else %}{{ text }}{% endif %}
{%- endfor %}</div>
{% endfor %}
</div>
{% endfor %}
"""


def render(scan: ScanResult, data: DataConfig, count: int) -> str:
    """Returns an HTML page with the scan's results and `count` samples, evenly spread."""
    count = min(count, len(scan.good))
    shown = scan.good[np.arange(count) * len(scan.good) // max(count, 1)]
    return render_page(
        "Data check",
        _BODY,
        verdict=report.verdict(scan, data),
        usable=len(scan.good),
        remarks=list(report.remarks(scan, data)),
        table=report.distribution_table(scan),
        bad_samples=scan.bad_samples[:_BAD_SAMPLES_SHOWN],
        more=max(len(scan.bad_samples) - _BAD_SAMPLES_SHOWN, 0),
        samples=[_card(scan, index) for index in shown.tolist()],
    )


def _card(scan: ScanResult, index: int) -> dict[str, Any]:
    """Returns the template's values for one sample."""
    conversation, encoder = scan.dataset[index], scan.encoder
    sample = encoder.encode(conversation)
    sides = {"" if conversation.is_desirable else "Undesirable": sample}
    if conversation.rejected:
        sides = dict(zip(("Chosen", "Rejected"), encoder.sides(conversation), strict=True))
    elif sample.branches:
        prompt = encoder.prompt(conversation)
        title = "The prompt" + (
            f", whose ground truth is: {prompt.ground_truth}" if prompt.ground_truth else ""
        )
        sides = {title: replace(prompt, label_rows=prompt.label_rows[:0])}
    views = {"": _all_pictures([conversation], encoder)}
    if index < scan.augmented and scan.dataset.augmenter:
        with suppress(SampleError):  # the scan reports a failure in the first epoch
            draws = [scan.dataset.augmenter(conversation, n, index) for n in range(_DRAWS_SHOWN)]
            if draws != [conversation] * _DRAWS_SHOWN:
                views[f"With data.augment, in {_DRAWS_SHOWN} epochs"] = _all_pictures(
                    draws, encoder
                )
    return {
        "location": scan.dataset.bad_sample(index, ""),
        "tokens": len(sample),
        "supervised": len(sample.targets),
        "views": list(views.items()),
        "sides": [(title, list(_token_runs(side, encoder))) for title, side in sides.items()],
    }


def _all_pictures(conversations: list[Conversation], encoder: SampleEncoder) -> list[dict]:
    """Returns the template's values for each vision input of the conversations, with its boxes."""
    inputs = [each for one in conversations for each in encoder.encode(one).shown_inputs]
    parts = (part for one in conversations for turn in one.turns for part in turn.parts)
    boxes = [part for part in parts if isinstance(part, Box)]
    max_side = 480 if len(inputs) < 3 else 320 if len(inputs) == 3 else 200
    return [picture for each in inputs for picture in _pictures(each, boxes, encoder, max_side)]


def _token_runs(sample: Sample, encoder: SampleEncoder) -> Iterator[tuple[str, str]]:
    """Splits a sample into runs of plain, supervised or visual tokens, as (kind, text)."""
    kinds = np.full(len(sample), "plain", dtype=object)
    for rows in sample.vision_rows:
        kinds[rows] = "visual"
    kinds[sample.label_rows + 1] = "supervised"
    for kind, pairs in groupby(zip(kinds, sample.tokens, strict=True), key=lambda pair: pair[0]):
        ids = [token for _, token in pairs]
        if kind == "visual":
            yield kind, f"{len(ids)} visual tokens"
        else:
            yield kind, encoder.tokenizer.decode(ids, control_tokens=True)


def _pictures(
    vision_input: VisionInput, boxes: list[Box], encoder: SampleEncoder, max_side: int
) -> Iterator[dict]:
    """Yields the template's values for an image, a tile, or a few frames of a video.

    `max_side` is the largest width or height on the page, in pixels.
    """
    times = getattr(vision_input.media, "times", None)
    pictures = encoder.pictures(vision_input)
    shown = np.unique(np.linspace(0, len(pictures) - 1, _FRAMES_SHOWN).round().astype(int))
    for frame in shown:
        picture = pictures[frame]
        caption = f"{picture.width}×{picture.height}"
        if times:
            caption += f" at {times[vision_input.transform.frames[frame]]:.2f} s"
            max_side = 240
        for box in boxes:
            if box.image == vision_input.media:
                _draw_box(box, vision_input, picture)
        side = max(picture.size)
        yield {
            "uri": data_uri(picture, 2 * max_side),
            "caption": caption,
            "width": max(picture.width * min(max(side, 128), max_side) // side, 1),
            "enlarged": side < 128,
        }


def _draw_box(box: Box, vision_input: VisionInput, picture: PIL.Image.Image) -> None:
    """Draws a box or a point on the resized image, or on a tile that was cropped from it."""
    width, height = vision_input.transform.sizes[-1]
    left, top, *_ = vision_input.transform.crop or (0, 0, 0, 0)
    xs = [x * width / box.image.width - left for x in box.coordinates[::2]]
    ys = [y * height / box.image.height - top for y in box.coordinates[1::2]]
    line_width = max(max(picture.size) // 200, 1)
    margin = 2 * line_width if len(xs) == 1 else 0  # a point
    corners = np.array([xs[0] - margin, ys[0] - margin, xs[-1] + margin, ys[-1] + margin])
    corners = corners.clip(-2 * line_width, max(picture.size) + 2 * line_width)
    PIL.ImageDraw.Draw(picture).rectangle(corners.tolist(), outline=_BOX_COLOUR, width=line_width)
