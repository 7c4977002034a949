"""Names that programs may already use."""

import re
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from inspect import signature
from operator import attrgetter
from pathlib import Path

import pytest
import torch
from PIL.Image import Transpose

from nemo_vlm import released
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
    assert (sizes.size, sizes.tensor, sizes.context, sizes.sequence) == (4, 1, 1, 1)
    assert sizes.trained and sizes.drops


def test_the_media_rules_are_in_their_package():
    from nemo_vlm.families.media import MediaRules, Qwen25Rules, SmolVLMRules

    assert issubclass(Qwen25Rules, MediaRules) and issubclass(SmolVLMRules, MediaRules)


def test_the_tables_lead_to_things_that_exist():
    for module, names in released.NAMES.items():
        assert all(hasattr(import_module(f"nemo_vlm.{module}"), name) for name in names), module
    for module, functions in released.KEYWORDS.items():
        for name, keywords in functions.items():
            taken = signature(attrgetter(name)(import_module(f"nemo_vlm.{module}"))).parameters
            assert all(new in taken and old not in taken for old, new in keywords.items()), name


def test_constructors_take_their_released_keywords():
    from nemo_vlm.parallel.pieces import Placement

    from nemo_vlm.data.sample import Sample, View
    from nemo_vlm.models.fillers import FILLER

    view = View(media=None, place=0, cut="cut")
    sample = Sample([1], [0], views=(view,), view_rows=([0],), label_rows=[], targets=[])
    assert (sample.vision_inputs[0].transform, sample.vision_rows) == ("cut", ([0],))
    assert replace(FILLER, view_samples=[7]).grid_samples == [7]
    assert Placement(torch.zeros(1), (), divided=True).tensor_parallel


def test_functions_and_planners_take_their_released_keywords(tmp_path):
    from nemo_vlm.parallel.pieces import Placement
    from nemo_vlm.planning.demand import worst_demand

    from nemo_vlm.families.media import media_rules
    from nemo_vlm.nn.lora import is_adapter
    from nemo_vlm.planning.step_time import Speeds, StepTimer

    assert not is_adapter(placement=Placement.whole("w", torch.zeros(1)))
    config = make_config(tmp_path)
    demand = worst_demand(config, media_rules(config.model, config.data, len))
    timer = StepTimer(config, demand=demand, speeds=Speeds(1, 1, 1))
    assert timer.sample_sizes is demand
    timer.demand = None
    assert timer.sample_sizes is None


@pytest.mark.slow
def test_layers_take_sight_only_in_a_program_that_imports_it():
    program = """
import torch
from nemo_vlm.config.model import StackConfig
from nemo_vlm.data.pack import Boundaries
from nemo_vlm.nn.layer import Attention, Layer
from nemo_vlm.nn.setup import Setup
from nemo_vlm.nn.weights import initialize_alone

assert not any(hasattr(each.forward, "__wrapped__") for each in (Attention, Layer))
from nemo_vlm.nn.attention import Sight

stack = StackConfig(num_layers=1, hidden_size=8, num_attention_heads=2)
rows, sight = torch.rand(3, 8), Sight(Boundaries.of([3]))
for module in Attention(stack, Setup()), Layer(stack, 0, Setup()):
    initialize_alone(module)
    assert torch.equal(module(rows, sight=sight), module(rows, sight))
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_layers_are_sized_from_a_stack(tmp_path):
    from nemo_vlm.config.layers import LayerInput
    from nemo_vlm.planning.layers import Layers

    config = make_config(tmp_path)
    sizes, stack = Layers(config, "decoder", "cpu"), config.model.decoder
    spec, pack = stack.layers[0], LayerInput(32, 48, 16, rotary=True)
    assert sizes.mlp(stack, rows=32) == sizes.sublayer(spec.feed_forward, pack)
    assert sizes.attention(stack, 32, 48, 16, rotary=True) == sizes.sublayer(spec.mixer, pack)
    assert sizes.layer(stack, 32, 48, 16, True) == sizes.layer(spec, pack)
    shorter = sizes.layer(spec=spec, pack=pack, mlp_rows=4)
    assert sizes.layer(stack, 32, 48, 16, True, 4) == shorter != sizes.layer(spec, pack)
    assert sizes.layer(stack=stack, rows=32, keys=48, reach=16, rotary=True, mlp_rows=4) == shorter


@pytest.mark.parametrize(
    ("turns", "turn"),
    [(0, None), (1, Transpose.ROTATE_90), (2, Transpose.ROTATE_180), (3, Transpose.ROTATE_270)],
)
def test_a_timeline_takes_a_number_of_quarter_turns(turns, turn):
    mirrored = Timeline(1, 1, Transpose.FLIP_LEFT_RIGHT, (), 0, None, [])
    assert mirrored.turn is Transpose.FLIP_LEFT_RIGHT
    assert Timeline(1, 1, turns, (), 0, None, []).turn is turn
    assert replace(mirrored, quarter_turns=turns).turn is turn
