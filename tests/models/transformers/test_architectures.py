"""Each architecture in docs/architectures.md trains, exports and generates as transformers does."""

import pytest

from tests.support.architecture_report import PAGE, documented_rows, verify
from tests.support.architectures import ARCHITECTURES, MODEL_TYPES, UNSUPPORTED, needs_torchvision

# One of each structure: dense, two-way attention over images, a prefix that sees ahead,
# cross-attention, an encoder-decoder, experts, 3-D positions with video, and recurrent layers.
IN_CI = {"llava", "gemma3", "paligemma", "mllama", "florence2", "aria", "glm4v", "lfm2_vl"}


def case(name):
    marks = [pytest.mark.slow if name in IN_CI else pytest.mark.exhaustive]
    if name not in MODEL_TYPES or needs_torchvision(name):
        marks.append(pytest.mark.torchvision)
    return pytest.param(name, marks=marks)


@pytest.mark.parametrize("model_type", [*map(case, documented_rows())])
def test_architecture_matches_transformers_and_its_row_in_the_docs(model_type, tmp_path):
    assert verify(model_type, tmp_path) == documented_rows()[model_type]


def test_the_docs_account_for_every_architecture():
    assert documented_rows().keys() >= IN_CI
    page = PAGE.read_text()
    assert [name for name in (*ARCHITECTURES, *UNSUPPORTED) if f"`{name}`" not in page] == []
