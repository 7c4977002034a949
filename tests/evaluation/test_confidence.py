from nemo_vlm.data.conversation import Conversation, Turn
from nemo_vlm.evaluation.answers import Answer
from nemo_vlm.evaluation.confidence import accuracy_by_confidence, field_confidence, fields_right
from nemo_vlm.evaluation.examples import ScoredExample


def example(prediction, reference, confidence=None, **fields):
    turns = Turn("user", ("Read it.",)), Turn("assistant", (reference,))
    answer = Answer(0, prediction, reference, False, None, {}, confidence, fields)
    return ScoredExample.from_conversation(lambda: Conversation(turns), answer)


def test_a_value_of_the_reference_makes_one_field_right_wherever_it_is_in_its_list():
    scored = example(
        '{"items": [{"n": 2.50}, {"n": 1}, {"n": 1}], "shop": "A", "tip": 1}',
        '{"shop": "a", "items": [{"n": 1}, {"n": 2.5}], "date": "May"}',
    )
    right = {"items[0].n": True, "items[1].n": True, "items[2].n": False}
    assert fields_right(scored) == right | {"shop": True, "tip": False}
    assert scored.terms["field_f1"][0] == 2 * 3


def test_accuracy_is_that_of_everything_at_or_above_each_threshold():
    reference = '{"a": 1, "b": 2}'
    cutoffs = accuracy_by_confidence(
        [
            example('{"a": 1, "b": 3}', reference, 0.2, a=0.9, b=0.2),
            example('{"a": 1, "b": 2}', reference, 0.8, a=0.9, b=0.8),
            example("yes", "yes", 0.8),
            example("yes", "no", 0.5),
        ]
    )
    assert cutoffs["answers"] == [
        *((100, 0.2, 4, 0.5), (90, 0.2, 4, 0.5), (75, 0.5, 3, 2 / 3)),
        *((50, 0.8, 2, 1), (25, 0.8, 2, 1)),  # a tie is kept whole
    ]
    assert [cutoff.accuracy for cutoff in cutoffs["fields"]] == [0.75, 0.75, 1, 1, 1]
    assert accuracy_by_confidence([example("yes", "yes")]) == {}


def test_an_empty_list_has_a_confidence_as_it_may_leave_items_out():
    text = '{"a": [ ], "b": [1], "c": {}}'
    probabilities = [{8: 0.3, 17: 0.5, 27: 0.7}.get(place, 0.9) for place in range(len(text))]
    spans = [(place, place + 1) for place in range(len(text))]
    assert field_confidence(text, text, spans, probabilities) == {"a": 0.3, "b[0]": 0.5, "c": 0.7}
    assert field_confidence("[]", "[]", [(0, 2)], [0.5]) == {}
