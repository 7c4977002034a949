"""Names that programs may already use."""

import re

from PIL.Image import Transpose

from nemo_vlm.data.media.clips import Timeline
from nemo_vlm.data.template import Template


def test_names_that_earlier_programs_use():
    source = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    assert Template(source, {}, control=re.compile("<end>")).end_of_turn == "<end>"
    turns = (None, Transpose.ROTATE_90, Transpose.ROTATE_180, Transpose.ROTATE_270)
    assert [Timeline(1, 1, t, (), 0, None, []).quarter_turns for t in turns] == [0, 1, 2, 3]
