"""Turns a function that takes a config into a console script."""

import argparse
import atexit
import gc
import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NoReturn

from nemo_vlm.cli.launcher.console import configure_console
from nemo_vlm.cli.status import exit_status
from nemo_vlm.config.compose import Composer
from nemo_vlm.config.errors import UserError
from nemo_vlm.config.files import CONF, to_yaml
from nemo_vlm.config.run import RunConfig
from nemo_vlm.config.schema import build, check_names
from nemo_vlm.resolve import resolve

CommandFunction = Callable[..., int | None]

_SWEEP_ONLY_OVERRIDE = r"\+*(hydra[./](launcher|sweeper)|optimized_metric=)"


def command(name: str, extras_type: type | None = None) -> Callable[[CommandFunction], "Command"]:
    """Returns a decorator that turns `run(config[, extras])` into a console script.

    The function's docstring becomes the text of `--help`.

    Args:
        name: The command's name. Its config groups come from `conf/<name>.yaml`.
        extras_type: A dataclass of the keys that only this command has. Its `str` and `Path`
            fields, and tuples of them, receive text exactly as it was typed. If it has a method
            `complete`, that may add to the other settings before they are resolved.
    """
    return lambda run: Command(name, run, extras_type)


@dataclass(frozen=True)
class Command:
    """A console script: it parses the command line, builds the config and calls `run`."""

    name: str
    run: CommandFunction
    extras_type: type | None

    def __call__(self, argv: Sequence[str] | None = None) -> NoReturn:
        configure_console()
        atexit.register(gc.freeze)  # collecting torch's objects would delay the exit by a second
        args = list(sys.argv[1:] if argv is None else argv)
        options, unknown = self._build_parser().parse_known_intermixed_args(args)
        if unknown:  # such as --learning_rate, for which the override parser suggests our key
            options.overrides = sorted(options.overrides + unknown, key=args.index)
        sys.exit(exit_status(lambda: self._main(options)))

    def _main(self, options: argparse.Namespace) -> int | None:
        """Runs the command once, runs it as a sweep, or only prints its config."""
        config_dir = options.config_dir and options.config_dir.expanduser().absolute()
        if config_dir and not config_dir.is_dir():
            raise UserError(f"--config-dir: there is no folder {config_dir}.")
        composer = Composer(self.name, self.extras_type, config_dir)
        overrides = composer.translate(options.overrides, sweeping=options.multirun)
        if options.multirun:
            from nemo_vlm.cli.sweep import run_sweep

            return run_sweep(composer, overrides, self.build_arguments, self.run)
        if any(re.match(_SWEEP_ONLY_OVERRIDE, item) for item in overrides):
            raise UserError(
                "A launcher, a sweeper and optimized_metric work only with --multirun. Add it."
            )
        arguments = self.build_arguments(composer, overrides)
        if options.cfg:
            print(to_yaml(arguments[0]), end="")
            return 0
        return self.run(*arguments)

    def build_arguments(self, composer: Composer, overrides: Sequence[str]) -> tuple[Any, ...]:
        """Returns the arguments for `run`: the config, and the command's extras if it has any."""
        settings = composer.settings(overrides)
        if not self.extras_type:
            return (resolve(settings, self.name),)
        names = [field.name for field in fields(self.extras_type)]
        check_names(settings, [*names, *(field.name for field in fields(RunConfig))])
        extras: Any = build(self.extras_type, {name: settings.pop(name, None) for name in names})
        if hasattr(extras, "complete"):
            extras.complete(settings)
        return resolve(settings, self.name), extras

    def _build_parser(self) -> argparse.ArgumentParser:
        composer = Composer(self.name)
        groups = ("model", "model/connector", "peft", "objective", "logger", "experiment")
        lines = [f"  {group + '=':18}{', '.join(composer.options(group))}" for group in groups]
        choices = "\n".join(textwrap.fill(line, 100, subsequent_indent=" " * 20) for line in lines)
        parser = argparse.ArgumentParser(
            prog=f"nemo-vlm-{self.name.replace('_', '-')}",
            description=inspect.getdoc(self.run) or inspect.getdoc(inspect.getmodule(self.run)),
            epilog=f"groups:\n{choices}\n\nEvery setting and its default: {CONF / 'config.yaml'}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings to change")
        mode = parser.add_mutually_exclusive_group()
        mode.add_argument(
            "-m", "--multirun", action="store_true", help="run a job for each value of key=a,b"
        )
        mode.add_argument("-c", "--cfg", choices=["job"], help="print the full config and exit")
        parser.add_argument(
            "-cd", "--config-dir", type=Path, metavar="DIR", help="a folder of your config groups"
        )
        return parser
