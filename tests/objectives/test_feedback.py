"""KTO's labelled answers, in the formats of other training tools."""

import pytest

from nemo_vlm.config.errors import UserError
from nemo_vlm.data.check.page import render
from nemo_vlm.data.check.survey import scan_data
from nemo_vlm.data.dataset import open_datasets
from nemo_vlm.data.encoding.encoder import SampleEncoder
from tests.objectives.test_edge_cases import only_row
from tests.objectives.test_records import FORMS as PAIRS
from tests.objectives.test_records import IMAGE, NO, YES, Q, assistant, configure, parts, user
from tests.support.answers import script
from tests.support.config import make_config
from tests.support.objectives import write_jsonl
from tests.support.samples import chat, noise

FORMS = {
    "TRL strings": {"prompt": Q, "completion": NO, "label": False, "image": "a.png"},
    "TRL turns": {"prompt": [user()], "completion": [assistant(NO)], "label": False} | IMAGE,
    "TRL parts": {"prompt": [parts("user", Q, True)], "completion": [parts("assistant", NO)]}
    | {"label": False, **IMAGE},
    "LLaMA-Factory": {
        "conversations": [{"from": "human", "value": f"<image>{Q}"}, {"from": "gpt", "value": NO}],
        "kto_tag": False,
        **IMAGE,
    },
    "Alpaca": {"instruction": Q, "input": "", "output": NO, "kto_tag": False} | IMAGE,
    "ms-swift": {"messages": [user(f"<image>{Q}"), assistant(NO)], "label": False} | IMAGE,
    "table": {"Image": "a.png", "Question": Q, "Answer": NO, "Label": "FALSE"},
}


def samples_of(folder, record, **options):
    """Returns the record's samples, and the answer and label of each."""
    config = configure(folder, record, "objective=kto", **options)
    encoder = SampleEncoder(config)
    dataset, _ = open_datasets(config, encoder)
    samples = [encoder.encode(dataset[index]) for index in range(len(dataset))]
    return samples, [(encoder.tokenizer.decode(s.targets), s.fields["label"]) for s in samples]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_sample(tmp_path, caplog, form):
    (sample,), labelled = samples_of(tmp_path, FORMS[form], table=form == "table")
    plain = SampleEncoder(make_config(tmp_path)).encode(chat((noise(32, 32), Q), NO))
    assert labelled == [(NO, False)] and sample.tokens.tolist() == plain.tokens.tolist()
    assert "not read" not in caplog.text


@pytest.mark.parametrize(
    ("value", "label"), [(True, True), (1, True), (0, False), (0.0, False), (" No", False)]
)
def test_a_label_may_be_a_number_or_a_word(tmp_path, value, label):
    assert samples_of(tmp_path, FORMS["ms-swift"] | {"label": value})[1] == [(NO, label)]


@pytest.mark.parametrize("form", ["TRL turns", "TRL whole", "LLaMA-Factory", "ms-swift", "table"])
def test_a_pair_becomes_two_samples(tmp_path, form):
    _, labelled = samples_of(tmp_path, PAIRS[form], table=form == "table")
    assert labelled == [(YES, True), (NO, False)]


def test_each_rejected_answer_of_a_list_is_one_sample(tmp_path):
    _, labelled = samples_of(tmp_path, PAIRS["TRL strings"] | {"rejected": [NO, "Maybe"]})
    assert labelled == [(YES, True), (NO, False), ("Maybe", False)]


def test_the_label_is_for_the_last_answer_only(tmp_path):
    turns = [user("Hi"), assistant("Hello"), user(), assistant(YES)]
    assert samples_of(tmp_path, {"messages": turns, "label": True} | IMAGE)[1] == [(YES, True)]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"label": None, "thumbs": True}, r"true or false in label.*not read: .*thumbs"),
        ({"label": 4}, "label should be true or false, not 4"),
        ({"label": "cat"}, "label should be true or false, not 'cat'"),
        ({"messages": [user(), assistant(NO), user("And?")]}, "the last turn must be"),
        ({"messages": [user(), assistant("")]}, "an answer is empty"),
    ],
)
def test_a_record_without_a_label_or_an_answer_is_bad(tmp_path, change, cause):
    with pytest.raises(UserError, match=cause):
        samples_of(tmp_path, FORMS["ms-swift"] | change)


@pytest.mark.slow
def test_the_data_check_page_marks_an_undesirable_answer(tmp_path):
    config = configure(tmp_path, FORMS["ms-swift"], "objective=kto")
    page = render(scan_data(config), config.data, 1)
    assert page.index("Undesirable") < page.index(f"<mark>{NO}")


@pytest.mark.slow
def test_validation_never_scores_against_an_undesirable_answer(tmp_path, monkeypatch):
    script(monkeypatch, lambda *_: "yes")
    labels = ("yes", True), ("no", False), ("no", False), ("no", True)
    records = [{"prompt": Q, "completion": text, "label": label} for text, label in labels]
    file = write_jsonl(records, tmp_path / "feedback.jsonl")
    row = only_row(tmp_path, f"objective=kto data.train={file} data.val={file}")
    assert row["val/exact_match"] == 0.5 and "val/reward_rejected" in row
