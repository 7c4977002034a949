from pathlib import Path

from nemo_vlm.data.conversation import Conversation, Image, Turn
from nemo_vlm.evaluation.answers import Answer
from nemo_vlm.evaluation.examples import ScoredExample


def test_a_page_is_named_with_its_number():
    page, embedded = Image(Path("a.pdf"), 9, 9, page=3), Image(b"", 9, 9, page=2)
    turns = Turn("user", (page, embedded, Image(Path("b.png"), 9, 9))), Turn("assistant", ("a",))
    example = ScoredExample.from_conversation(
        lambda: Conversation(turns), Answer(0, "", "a", False)
    )
    assert example.images == ["a.pdf#page=3", None, "b.png"]
