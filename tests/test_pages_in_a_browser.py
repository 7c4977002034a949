"""Opens every kind of HTML page in headless Chromium, in a wide and in a narrow window."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from tests.support import records as r
from tests.support.commands import run_command

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    *["--no-sandbox"] * (os.geteuid() == 0),
)
# The pages forbid scripts, so an outer page holds them in frames and measures them.
MEASURE = """<pre></pre><script>
onload = () => document.querySelector("pre").textContent = JSON.stringify(Object.fromEntries(
  [...document.querySelectorAll("iframe")].map(({title, contentDocument: page}) => [title, {
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    pictures: [...new Set([...page.images].map(image => image.naturalWidth > 0))],
    curves: [...page.querySelectorAll("figure .line")].filter(line => line.getBBox().width).length,
    injected: page.querySelectorAll("blink").length,
    external: page.querySelectorAll("link, script, [src]:not([src^='data:'])").length,
  }])))
</script>"""


def measure(pages, folder):
    """Returns what Chromium measures of each page, by "<name> <window width>"."""
    frames = (
        f'<iframe title="{name} {width}" width={width} srcdoc="{html.escape(page.read_text())}">'
        "</iframe>"
        for name, page in pages.items()
        for width in (360, 1200)
    )
    (outer := folder / "outer.html").write_text("<meta charset=utf-8>" + MEASURE + "".join(frames))
    command = [CHROMIUM, *FLAGS, f"--user-data-dir={folder}/profile", "--dump-dom", outer.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(re.search("<pre>(.*?)</pre>", dom)[1])


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_pages_fit_their_window_and_show_their_pictures_and_curves(tmp_path):
    long_word = "long_name_" * 12
    r.noise(900, 300).save(tmp_path / f"{long_word}.png")
    answer = json.dumps({long_word: "<blink>1</blink>"})
    record = {"image": f"{long_word}.png", "question": "<blink>Read it</blink>", "answer": answer}
    r.write_lines(tmp_path / "a.jsonl", [record] * 2)
    answering = (
        "data.val=a.jsonl",
        "data.num_workers=0",
        "generation.max_new_tokens=2",
        "logger=none",
    )
    models = f"model.pretrained={long_word}", f"baseline={long_word}"
    for command in (
        ("check-data", "data.train=a.jsonl", "page=check.html"),
        ("train", "data.train=a.jsonl", *answering, "trainer.max_steps=2", f"run_dir={long_word}"),
        ("evaluate", *models, *answering, "run_dir=scores"),
    ):
        result = run_command(*command, cwd=tmp_path)
        assert result.code == 0, result.err
    shutil.copytree(tmp_path / long_word, tmp_path / "copy", symlinks=True)
    assert run_command("report", long_word, "copy", cwd=tmp_path).code == 0

    names = {
        "check": "check.html",
        "evaluation": "scores/answers.html",
        "answers": f"{long_word}/answers.html",
        "report": f"{long_word}/report.html",
        "comparison": "comparison.html",
    }
    measured = measure({name: tmp_path / file for name, file in names.items()}, tmp_path)
    curves = {name: page.pop("curves") for name, page in measured.items()}
    expected = {"overflow": 0, "pictures": [True], "injected": 0, "external": 0}
    assert measured == {f"{name} {width}": expected for name in names for width in (360, 1200)}
    assert curves["comparison 360"] == 2 * curves["report 1200"] > 6
