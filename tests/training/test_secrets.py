import sys

from nemo_vlm.config.files import to_yaml
from nemo_vlm.training.secrets import command_line, without_secrets
from tests.support.config import make_config
from tests.support.runs import mishap


def test_keys_and_tokens_in_a_callback_are_hidden(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", "SECRET-in-the-environment")
    callback = mishap(
        "Tally",
        wandb_key="SECRET1",
        url="https://example.invalid/hook?room=7&token=SECRET2&sig=SECRET3",
        note="SECRET-in-the-environment",
    )
    monkeypatch.setattr(sys, "argv", ["nemo-vlm-train", callback])
    config = make_config(tmp_path, callback)
    for written in (to_yaml(without_secrets(config)), command_line(config)[1]):
        assert "SECRET" not in written and "room=7" in written


def test_an_ordinary_value_under_a_key_changes_no_other_setting(tmp_path, monkeypatch):
    monkeypatch.setenv("CACHE_KEY", "composed")
    monkeypatch.setenv("PROJECT_KEY", tmp_path.name)
    monkeypatch.setattr(sys, "argv", ["nemo-vlm-train", "model=composed"])
    config = make_config(tmp_path, mishap("Tally", metric_key="val/loss"))
    written = without_secrets(config)
    for section in ("model", "run_dir", "checkpoint"):
        assert getattr(written, section) == getattr(config, section)
    assert command_line(config) == sys.argv
