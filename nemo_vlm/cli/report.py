"""Implements nemo-vlm-report, which draws the curves of one or more runs on one HTML page."""

import argparse
import inspect
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from nemo_vlm.cli.launcher.console import configure_console
from nemo_vlm.cli.status import exit_status
from nemo_vlm.config.errors import UserError, require
from nemo_vlm.printable import printable
from nemo_vlm.reporting.run_report.history import read_history
from nemo_vlm.reporting.run_report.page import REPORT_FILE, write_report
from nemo_vlm.run_folder.folder import RunFolder

logger = logging.getLogger(__name__)

_COMPARISON_FILE = "comparison.html"


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Overlay the curves, scores and sample answers of training runs on one offline page.

    examples:
      nemo-vlm-report runs/lora runs/full       (writes comparison.html)
      nemo-vlm-report runs out=all.html         (every run in a folder, such as a sweep's)
      nemo-vlm-report runs/mine                 (rewrites runs/mine/report.html)
    """
    configure_console()
    parser = argparse.ArgumentParser(
        prog="nemo-vlm-report",
        usage="%(prog)s FOLDER [FOLDER ...] [out=FILE.html]",
        description=inspect.getdoc(main),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("words", nargs="+", metavar="FOLDER", help="a run, or a folder of runs")
    words = parser.parse_args(argv).words
    sys.exit(exit_status(lambda: _report(words)))


def _report(words: Sequence[str]) -> None:
    """Writes the page that the command line asks for, and prints its path."""
    outs = [word.removeprefix("out=") for word in words if word.startswith("out=")]
    try:
        runs = _find_runs([word for word in words if not word.startswith("out=")])
        histories = [read_history(run) for run in runs]
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None
    default = runs[0] / REPORT_FILE if len(runs) == 1 else Path(_COMPARISON_FILE)
    out = Path(outs[-1]).expanduser() if outs else default
    require(
        out.suffix == ".html" and not out.is_dir(),
        f"out={out} must name an HTML file, such as out={_COMPARISON_FILE}.",
    )
    write_report(histories, out)
    print(printable(f"The report of {len(runs)} run(s) is in {out}"))


def _find_runs(names: Sequence[str]) -> list[Path]:
    """Returns the runs that the paths are or contain, each once.

    A path with no run gets only a warning, because `runs/*` also matches other commands' output.
    """
    runs: dict[Path, Path] = {}
    without_runs = []
    for name in names:
        path = Path(name).expanduser()
        require(
            path.exists(),
            f"There is no folder {name}. Name the runs' folders, and optionally out=FILE.html.",
        )
        found = _runs_in(path)
        without_runs += [name] * (not found)
        for run in found:
            runs.setdefault(run.resolve(), run)
    require(
        bool(runs), "Found no training run. Name a folder that was a run_dir, with its run.json."
    )
    if without_runs:
        logger.warning("Left out, as they hold no training run: %s", ", ".join(without_runs))
    return list(runs.values())


def _runs_in(path: Path, depth: int = 2) -> list[Path]:
    """Returns `path` if it is a training run, or else the runs up to `depth` levels below it."""
    if RunFolder(str(path)).record():
        return [path]
    children = sorted(path.glob("*/")) if depth else []
    return [run for child in children for run in _runs_in(child, depth - 1)]
