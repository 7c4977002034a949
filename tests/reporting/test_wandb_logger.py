import contextlib
import os
import shlex
import signal
import time

import psutil
import pytest

from nemo_vlm.reporting.wandb_logger import SafeWandbLogger
from nemo_vlm.reporting.wandb_sync import sync_command
from tests.support.commands import RunningCommand
from tests.support.config import make_config
from tests.support.logged import offline_runs

pytestmark = pytest.mark.slow
KEY = "0123456789abcdef" * 2 + "01234567"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Provides an empty home folder, so nobody is logged in and wandb leaves nothing behind."""
    home = tmp_path / "home"
    home.mkdir()
    for name in [name for name in os.environ if name.startswith(("WANDB_", "XDG_"))]:
        monkeypatch.delenv(name)
    for name, value in {"HOME": home, "NETRC": home / "netrc", "WANDB_SILENT": "false"}.items():
        monkeypatch.setenv(name, str(value))
    return home


@pytest.fixture
def init_calls(monkeypatch):
    """Replaces `wandb.init` with a failing fake, so no server is reached. Returns its calls."""
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    calls = []

    def failing_init(**arguments):
        calls.append(arguments)
        raise wandb.errors.CommError(f"key {KEY} was refused")

    monkeypatch.setattr(wandb, "init", failing_init)
    return calls


def make_logger(run_dir, **settings):
    overrides = [f"logger.{key}={value}" for key, value in settings.items() if value]
    return SafeWandbLogger(make_config(run_dir, f"run_dir={run_dir}", "logger=wandb", *overrides))


def services():
    children = psutil.Process().children(recursive=True)
    return [p for p in children if "wandb" in p.name() and p.status() != psutil.STATUS_ZOMBIE]


def test_a_restart_keeps_the_run_id_and_logs_repeated_steps(tmp_path, home, capfd):
    run_dir = tmp_path / "my run"
    for steps in ([1, 2, 3], [3, 4]):
        logger = make_logger(run_dir, project="birds", group="sweep-1")
        logger.log_hyperparams({"optim": {"lr": 0.25}})
        for step in steps:
            logger.log_metrics({"train/loss": 1 / step}, step)
        (service,) = services()
        assert "--no-observability" in service.cmdline()
        assert service.net_connections("inet") == []
        logger.finalize("success")
        assert services() == []

    first, second = offline_runs(run_dir)
    assert first.run.run_id == second.run.run_id
    assert (first.run.project, first.run.run_group) == ("birds", "sweep-1")
    assert first.config["optim"] == {"lr": 0.25}
    assert [(row["step"], row["train/loss"]) for row in second.history] == [(3, 1 / 3), (4, 0.25)]
    program, action, *folders = shlex.split(sync_command(run_dir))
    assert (program, action) == ("wandb", "sync")
    assert set(folders) == {str(first.folder), str(second.folder)}
    assert [path for path in home.rglob("*") if path.is_file()] == []
    assert "WANDB_DATA_DIR" not in os.environ
    assert capfd.readouterr() == ("", "")


def test_an_offline_run_allows_resuming(tmp_path, init_calls):
    make_logger(tmp_path).log_metrics({"train/loss": 1}, 1)
    assert [(call["mode"], call["resume"]) for call in init_calls] == [("offline", "allow")]


def test_no_secret_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setattr("sys.argv", ["train.py", f"token={KEY}"])
    logger = make_logger(tmp_path / "run", mode="offline")
    logger.log_metrics({"train/loss": 1.0}, 1)
    logger.finalize("success")
    assert len(offline_runs(tmp_path / "run")[0].history) == 1
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if KEY.encode() in path.read_bytes()] == []


@pytest.mark.parametrize(
    ("login", "asked", "mode"),
    [
        (None, None, "offline"),
        (None, "online", "offline"),
        ("variable", None, "online"),
        ("netrc", None, "online"),
        ("variable", "offline", "offline"),
    ],
)
def test_the_logger_goes_online_only_if_logged_in(
    tmp_path, home, monkeypatch, init_calls, login, asked, mode
):
    if login == "variable":
        monkeypatch.setenv("WANDB_API_KEY", KEY)
    elif login == "netrc":
        from wandb.sdk.lib import wbauth

        wbauth.write_netrc_auth(host="https://api.wandb.ai", api_key=KEY)
    make_logger(tmp_path, mode=asked).log_metrics({"train/loss": 1.0}, 1)
    (call,) = init_calls
    assert call["mode"] == mode
    assert call["settings"].x_disable_meta  # or an online run would upload the command line
    assert call["settings"].x_disable_stats == (mode == "offline")


def test_a_failure_at_the_start_is_one_warning(tmp_path, monkeypatch, init_calls, caplog):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    logger = make_logger(tmp_path)
    logger.log_hyperparams({"seed": 1})
    logger.log_metrics({"train/loss": 1.0}, 1)
    logger.experiment.log({"from a user's callback": 1})
    logger.finalize("success")
    (warning,) = caplog.messages
    assert "was refused" in warning
    assert KEY not in warning
    assert len(init_calls) == 1


def test_a_crash_of_the_wandb_service_is_one_warning(tmp_path, caplog, capfd):
    logger = make_logger(tmp_path)
    logger.log_metrics({"train/loss": 1.0}, 1)
    (service,) = services()
    service.kill()
    for step in range(2, 50):
        logger.log_metrics({"train/loss": 1.0}, step)
    logger.finalize("success")
    (warning,) = [r.message for r in caplog.records if r.name.startswith("nemo_vlm")]
    assert "Training continues" in warning
    assert services() == []
    assert capfd.readouterr() == ("", "")


def test_a_killed_run_leaves_no_service_behind(tmp_path):
    def train():
        make_logger(tmp_path).log_metrics({"train/loss": 1.0}, 1)
        print(services()[0].pid)
        signal.pause()

    run = RunningCommand(train, [])
    run.wait_until(lambda: run.out.endswith("\n"))
    service = psutil.Process(int(run.out))
    os.kill(run.pid, signal.SIGKILL)
    run.wait()
    with contextlib.suppress(psutil.NoSuchProcess):
        for _ in range(300):
            if service.status() == psutil.STATUS_ZOMBIE:
                return
            time.sleep(0.1)
        service.kill()
        pytest.fail("the service outlived the run")
