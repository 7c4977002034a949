"""Tests on real systems. `make test-integration` installs what they need, and none may skip."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def require():
    """`require(*programs)` fails the test unless it runs as root and finds every program."""

    def check(*programs):
        if os.geteuid() != 0:
            pytest.fail("This test needs root. Run `make test-integration` as root.", pytrace=False)
        if missing := ", ".join(name for name in programs if not shutil.which(name)):
            pytest.fail(f"Not installed: {missing}. Run `make test-integration`.", pytrace=False)

    return check


@pytest.fixture(scope="session")
def copy_checkout(tmp_path_factory):
    """`copy_checkout()` returns the files that git does not ignore, as cloned with umask 077."""

    def copy():
        folder = tmp_path_factory.mktemp("checkout")
        git = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        for name in subprocess.check_output(git, cwd=ROOT, text=True).split("\0"):
            if (ROOT / name).is_file():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, folder / name)
        subprocess.run(["chmod", "-R", "go=", folder], check=True)
        return folder

    return copy


def _fail_if_skipped(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"An integration test may not skip. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))
