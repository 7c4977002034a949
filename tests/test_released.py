"""Names that programs may already use."""

import re
from importlib import import_module
from pathlib import Path

import torch
from PIL.Image import Transpose

from nemo_vlm.data.conversation import Reference
from nemo_vlm.data.media.clips import Timeline
from nemo_vlm.data.template import Template
from tests.support.config import make_config


def test_names_that_earlier_programs_use():
    source = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    assert Template(source, {}, control=re.compile("<end>")).end_of_turn == "<end>"
    turns = (None, Transpose.ROTATE_90, Transpose.ROTATE_180, Transpose.ROTATE_270)
    assert [Timeline(1, 1, t, (), 0, None, []).quarter_turns for t in turns] == [0, 1, 2, 3]


def test_every_function_and_class_of_release_0_1_0_is_importable():
    missing = []
    for line in Path(__file__).with_name("released-names.txt").read_text().splitlines():
        module, *names = line.split()
        found = import_module(f"nemo_vlm.{module}")
        missing += [f"{module}.{name}" for name in names if not hasattr(found, name)]
    assert missing == []


def test_an_old_name_is_the_new_thing():
    from nemo_vlm.parallel.pieces import Placement

    from nemo_vlm.parallel import pieces, sharding

    assert pieces is sharding and Placement is sharding.ShardedParameter
    placement = Placement.whole("w", torch.zeros(2, 3))
    assert not placement.divided and [piece.shape for piece in placement.pieces()] == [(2, 3)]
    assert not hasattr(pieces, "Unheard")


def test_the_record_readers_take_their_released_arguments(tmp_path):
    from nemo_vlm.data.formats import messages, rows, tags, turns, values

    data = make_config(tmp_path).data
    row = values.with_plain_keys({" Question": "q", "answer": "a", "file": "x.mp4"}, "a record")
    read = messages.read_messages([{"user": "q", "assistant": "a"}], 8)
    assert rows.row_messages(row, row, data) == read
    assert rows.other_media(row, data, True) == ([], ["x.mp4"])
    made = turns.assemble(read, [], [], None, "s", None, None, 8)
    assert [turn.parts for turn in made] == [("s",), ("q",), ("a",)]
    tags.place_objects([parts := ["<ref-object>"]], {"ref": ["cat"]}, 8)
    assert Reference("cat") in parts


def test_renamed_members_keep_their_released_names(tmp_path):
    from nemo_vlm.planning.demand import Example

    from nemo_vlm import Perceiver, PerceiverConfig
    from nemo_vlm.hf.weights import ORIGIN
    from nemo_vlm.planning.layers import Layers

    assert Example(1, 1, ()).cuts == () and ORIGIN == "origin.json"
    assert [each.name for each in Perceiver(PerceiverConfig(), 8).place("p")] == ["p.latents"]
    sizes = Layers(make_config(tmp_path), "decoder", "cpu")
    assert sizes.whole(2, 3) == sizes.divided(2, 3) == 24
