"""The ground truth of a record is found in the layouts of other trainers."""

import pytest

from nemo_vlm.config.errors import UserError
from nemo_vlm.data.dataset import open_datasets
from nemo_vlm.data.encoding.encoder import SampleEncoder
from tests.support import records as r
from tests.support.config import make_config
from tests.support.published import tiny_checkpoint

Q = "How many crates?"
ASKED = [{"role": "user", "content": f"<image>{Q}"}]
PICTURE = {"bytes": r.image_bytes(r.noise(40, 30)), "path": None}
VERL = {"data_source": "mine", "prompt": ASKED, "images": [PICTURE], "ability": "counting"}
VERL |= {"reward_model": {"style": "rule", "ground_truth": "3"}, "extra_info": {"index": 0}}


def says(text):
    return [{"role": "assistant", "content": text}]


def read(folder, record, *overrides):
    """Returns the record as a conversation, and its reference as the model would write it."""
    path = folder / "a.parquet"
    r.CONTAINERS["rows.parquet"](path, [record])
    config = make_config(folder, f"data.train={path}", *overrides)
    encoder = SampleEncoder(config)
    conversation = open_datasets(config, encoder)[0][0]
    return conversation, encoder.prompt(conversation).ground_truth


@pytest.mark.parametrize("objective", ["grpo", "sft"])
@pytest.mark.parametrize(
    "record",
    [
        VERL,
        {"images": [PICTURE], "problem": f"<image>{Q}", "answer": "3"},
        {"image": PICTURE, "problem": Q, "solution": "3"},
        {"images": [PICTURE], "messages": ASKED + says("A few."), "solution": "3"},
        {"image": PICTURE, "question": Q, "answer": "A few.", "solution": 3},
    ],
    ids=["verl", "EasyR1", "R1-V", "ms-swift", "table"],
)
def test_the_ground_truth_is_found_with_no_settings(tmp_path, record, objective):
    conversation, reference = read(tmp_path, record, f"objective={objective}")
    assert r.transcript(conversation)[0] == f"user: [image 40x30]{Q}"
    assert (reference, conversation.unread) == ("3", {})


def test_a_solution_does_not_replace_the_supervised_answer(tmp_path):
    record = {"images": [PICTURE], "messages": ASKED + says("A few."), "solution": "3"}
    assert r.transcript(read(tmp_path, record)[0])[-1] == "assistant*: A few."


@pytest.mark.parametrize(
    "solution", ["Count them all " * 8, "There are 2 and 1 more.", "左边有两个，右边还有一个。"]
)
def test_a_solution_that_explains_the_answer_is_not_the_ground_truth(tmp_path, solution):
    """ScienceQA and MathVision have such a column."""
    record = {"image": PICTURE, "question": Q, "answer": "3", "solution": solution}
    conversation, reference = read(tmp_path, record)
    assert reference == "3" and list(conversation.unread) == ["solution"]


def test_a_solution_belongs_to_the_last_question(tmp_path):
    turns = [*ASKED, *says("A few."), {"role": "user", "content": "Exactly?"}]
    conversation, reference = read(
        tmp_path, {"images": [PICTURE], "messages": turns, "solution": "3"}
    )
    assert (conversation.last_question.parts, reference) == (("Exactly?",), "3")


def test_the_ground_truth_may_be_a_list_of_correct_answers(tmp_path):
    listed = VERL | {"reward_model": {"ground_truth": ["3", "three"]}}
    conversation, reference = read(tmp_path, listed, "objective=grpo")
    assert (reference, conversation.references) == ("3", ("3", "three"))
    assert read(tmp_path, {"image": PICTURE, "problem": Q, "solution": ["3"]})[1] == "3"


def test_a_flattened_verl_table_has_its_ground_truth_found(tmp_path):
    """`Dataset.flatten` and `pandas.json_normalize` put dots in the column names."""
    header = "prompt,reward_model.style,reward_model.ground_truth,extra_info.index"
    (tmp_path / "a.csv").write_text(f"{header}\n{Q},rule,3,0\n")
    (conversation,) = r.load(tmp_path / "a.csv")
    assert r.transcript(conversation) == [f"user: {Q}", "assistant*: 3"]
    assert not conversation.unread


def test_broken_json_on_a_dotted_path_is_reported_as_broken(tmp_path):
    with pytest.raises(UserError, match="broken JSON"):
        read(tmp_path, {"qa": '{"ask": "q', "answer": "a"}, "data.columns.question=qa.ask")


def test_columns_may_be_dotted_paths(tmp_path):
    record = {"page": {"scans": [PICTURE]}, "qa": [{"Ask": Q, "truth": {"count": 3}}]}
    columns = {"image": "page.scans", "question": "qa.0.Ask", "answer": "qa.0.truth.count"}
    settings = [f"data.columns.{key}={path}" for key, path in columns.items()]
    conversation, _ = read(tmp_path, record, *settings)
    assert r.transcript(conversation) == [f"user: [image 40x30]{Q}", "assistant*: 3"]
    with pytest.raises(UserError, match=r"'page\.scan', which is not there"):
        read(tmp_path, record, *settings[1:], "data.columns.image=page.scan")
    with pytest.raises(UserError, match=r"'qa\.0\.truht', which is not there"):
        read(tmp_path, record, *settings[:2], "data.columns.answer=qa.0.truht")


@pytest.mark.parametrize(
    "sides",
    [
        {"prompt": ASKED, "chosen": says("3"), "rejected": says("4")},
        {"chosen": ASKED + says("3"), "rejected": ASKED + says("4")},
        {"prompt": Q, "chosen": "3", "rejected": "4"},
    ],
)
def test_a_pair_is_scored_against_its_chosen_text(tmp_path, sides):
    conversation, reference = read(
        tmp_path, {"images": [PICTURE], **sides}, "data.columns.answer=chosen"
    )
    assert r.transcript(conversation) == [f"user: [image 40x30]{Q}", "assistant*: 3"]
    assert reference == "3"


def test_a_file_whose_answers_are_all_one_item_lists_is_rejected(tmp_path):
    record = {"image": PICTURE, "query": Q, "label": ["14"]}
    with pytest.raises(UserError, match=r"data\.columns\.answers=label"):
        read(tmp_path, record, "data.columns.answer=label")
    assert read(tmp_path, record, "data.columns.answers=label")[1] == "14"


BOX = [1200, 900, 2400, 1800]
LARGE = {"bytes": r.image_bytes(r.noise(8, 6).resize((2400, 1800), 0)), "path": None}
WHERE = {"image": LARGE, "question": "The white patch"}


def model(folder, family):
    source = tiny_checkpoint(family, folder / "source")
    return "model=auto", f"model.pretrained={source}", "objective=grpo", "data.max_pixels=40000"


@pytest.mark.exhaustive
@pytest.mark.parametrize("key", ["solution", "answer"])
@pytest.mark.parametrize(
    ("family", "expected"),
    [("qwen2_5_vl", "[112, 84, 224, 168]"), ("qwen3_vl", "[500, 500, 1000, 1000]")],
)
def test_a_typed_box_is_rescaled_once_its_units_are_known(tmp_path, key, family, expected):
    settings, record = model(tmp_path, family), WHERE | {key: str(BOX)}
    with pytest.raises(UserError, match=r"data\.box_units=pixels"):
        read(tmp_path, record, *settings)
    assert read(tmp_path, record, *settings, "data.box_units=pixels")[1] == expected
    assert read(tmp_path, record, *settings, "data.box_units=model")[1] == str(BOX)
    shares = WHERE | {key: "[0.5, 0.5, 1.0, 1.0]"}
    assert read(tmp_path, shares, *settings, "data.box_units=norm1")[1] == expected


def test_a_solution_takes_its_boxes_from_objects(tmp_path):
    record = WHERE | {"solution": "<bbox>", "objects": {"bbox": [BOX]}}
    assert read(tmp_path, record, *model(tmp_path, "qwen3_vl"))[1] == "[500, 500, 1000, 1000]"


@pytest.mark.parametrize("units", ["null", "pixels"])
def test_four_numbers_that_were_asked_for_as_values_stay_as_they_are(tmp_path, units):
    record = WHERE | {"question": "List the ages where it peaks.", "answer": "[10, 20, 30, 40]"}
    settings = *model(tmp_path, "qwen2_5_vl"), f"data.box_units={units}"
    assert read(tmp_path, record, *settings)[1] == record["answer"]


@pytest.mark.parametrize("question", ["Locate the prices.", "The white patch"])
def test_a_box_is_rescaled_whatever_else_is_asked(tmp_path, question):
    turns = [{"role": "user", "content": question}, *says(str(BOX))]
    record = {"image": LARGE, "messages": [*turns, {"role": "user", "content": Q}, *says("1")]}
    settings = model(tmp_path, "qwen3_vl")
    with pytest.raises(UserError, match="box_units"):
        read(tmp_path, record, *settings)
    conversation, _ = read(tmp_path, record, *settings, "data.box_units=pixels")
    assert conversation.turns[1].parts[0].coordinates == tuple(BOX)
