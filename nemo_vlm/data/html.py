"""Renders self-contained HTML pages, in which users' text is escaped."""

import base64
import io
from collections.abc import Iterator
from typing import Any

import jinja2
import PIL.Image

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ title }}</title>
<style>
:root { color-scheme: light dark; --line: #8884; --good: #1a7f37; --bad: #d1343e; }
@media (prefers-color-scheme: dark) { :root { --good: #4cc26a; --bad: #ff7b80; } }
body { font: 15px/1.5 system-ui, sans-serif; margin: 2rem auto; max-width: 70rem; padding: 0 1rem; }
h1, li, p { overflow-wrap: anywhere; }
h2 { margin-top: 2rem; }
table { border-collapse: collapse; display: block; overflow-x: auto; }
tr { border-bottom: 1px solid var(--line); }
tr:has(> th:empty) { font-weight: bold; }
th, td { padding: .3rem 1.2rem .3rem 0; text-align: left; vertical-align: top; }
td.muted { min-width: 9rem; }
.number { font-variant-numeric: tabular-nums; text-align: right; }
td.number { white-space: nowrap; }
.card { border: 1px solid var(--line); border-radius: 8px; margin: 1rem 0; padding: 1rem; }
.pictures { align-items: flex-start; display: flex; flex-wrap: wrap; gap: .5rem; margin: .5rem 0; }
.pictures img { max-width: 100%; outline: 1px solid var(--line); }
.text { font: 13px/1.6 ui-monospace, monospace; overflow-wrap: anywhere; white-space: pre-wrap; }
.muted { opacity: .65; overflow-wrap: anywhere; }
.good { color: var(--good); }
.bad { color: var(--bad); }
mark { background: #ffe27a; border-radius: 3px; color: #000; }
</style>
</head>
<body>
<h1>{{ title }}</h1>
{% block body %}{% endblock %}
</body>
</html>
"""

_TEMPLATES = jinja2.Environment(
    loader=jinja2.DictLoader({"page": _PAGE}), autoescape=True, undefined=jinja2.StrictUndefined
)


def render_page(title: str, body: str, **values: Any) -> str:
    """Renders a page from the Jinja template `body`.

    `body` must not contain users' text. Pass that in `values`, which are HTML-escaped.
    """
    return "".join(stream_page(title, body, **values))


def stream_page(title: str, body: str, **values: Any) -> Iterator[str]:
    """Yields the page of `render_page` in pieces, so that a large page is never all in memory."""
    template = _TEMPLATES.from_string(
        '{% extends "page" %}{% block body %}' + body + "{% endblock %}"
    )
    for piece in template.generate(title=title, **values):
        # A file name may contain bytes that are not valid UTF-8.
        yield piece.encode(errors="replace").decode()


def data_uri(image: PIL.Image.Image, longest: int = 768) -> str:
    """Returns the image as a URI for `<img src>`, shrunk to at most `longest` pixels a side."""
    image = image.convert("RGB")
    image.thumbnail((longest, longest))
    image_format = "png" if image.width * image.height <= 128 * 128 else "jpeg"
    file = io.BytesIO()
    image.save(file, image_format, quality=88)
    return f"data:image/{image_format};base64,{base64.b64encode(file.getvalue()).decode()}"
