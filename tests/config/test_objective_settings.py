"""How `objective=` is chosen, stored and refused."""

import pytest

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.files import read_config, to_yaml, write_config
from nemo_vlm.config.objective import CustomObjectiveConfig, SFTConfig
from tests.support.config import make_config

CUSTOM = ("objective=custom", "objective._target_=mine.Loss")


def test_a_custom_objective_takes_any_key_and_survives_being_saved(tmp_path):
    config = make_config(tmp_path, "objective=sft", *CUSTOM, "objective.beta=-0.5")
    assert config.objective == CustomObjectiveConfig(_target_="mine.Loss", arguments={"beta": -0.5})
    write_config(config, saved := tmp_path / "saved.yaml")
    assert read_config(saved) == make_config(tmp_path, f"experiment={saved}") == config
    changed = make_config(tmp_path, f"experiment={saved}", *CUSTOM[:1], "objective.beta=2")
    assert changed.objective.arguments == {"beta": 2}


def test_a_config_saved_without_an_objective_is_sft(tmp_path):
    text = to_yaml(make_config(tmp_path)).replace("objective:\n  type: sft\n", "")
    assert "objective:" not in text
    (saved := tmp_path / "saved.yaml").write_text(text)
    assert read_config(saved).objective == SFTConfig()
    assert make_config(tmp_path, f"experiment={saved}").objective == SFTConfig()
    assert make_config(tmp_path, f"experiment={saved}", *CUSTOM).objective.type == "custom"


@pytest.mark.parametrize(
    ("command", "overrides", "message"),
    [
        ("train", ["objective=costum"], "Did you mean objective=custom"),
        ("train", ["objective=custom"], "objective._target_ is not set"),
        ("train", ["objective=sft", CUSTOM[1]], "Add objective=custom"),
        ("train", ["objective.beta=1"], "There is no setting objective.beta"),
        ("generate", CUSTOM, "objective does nothing in nemo-vlm-generate"),
        ("export", ["objective.beta=1"], "objective.beta does nothing in nemo-vlm-export"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(tmp_path, command, overrides, message):
    with pytest.raises(UserError, match=message):
        make_config(tmp_path, *overrides, command=command)
