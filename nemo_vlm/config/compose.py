"""Uses Hydra to turn a command line into the settings that the user gave, with no defaults."""

import hashlib
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import permutations, takewhile
from pathlib import Path
from typing import Any, get_origin

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.files import CONF, load_yaml, overlay, packaged_settings
from nemo_vlm.config.ignored_keys import check_no_ignored_keys
from nemo_vlm.config.migrations import upgrade_user_settings
from nemo_vlm.config.other_tools import ADVICE
from nemo_vlm.config.overrides import is_text, parse, quote, to_hydra
from nemo_vlm.config.run import RunConfig
from nemo_vlm.config.schema import Settings, advice_for, key_types, nearest

_GROUPS = ("model", "peft", "objective", "logger", "experiment")
_OVERRIDE_START = re.compile(r"\+*(?!-)(~[\w./@-]+(=|$)|[\w./@-]+=)")


@dataclass(frozen=True)
class Composer:
    """Composes `conf/<command>.yaml` with the user's overrides."""

    command: str
    extras_type: type | None = None  # the dataclass of the keys that only this command has
    config_dir: Path | None = None  # a folder of user-defined groups, such as experiment/

    @property
    def config_name(self) -> str:
        return self.command.replace("-", "_")

    def translate(self, arguments: Sequence[str], sweeping: bool = False) -> list[str]:
        """Rewrites the command line's `key=value` arguments in Hydra's override grammar.

        Args:
            arguments: The arguments as the user typed them.
            sweeping: Whether `--multirun` is on, so that commas may separate a key's values.
        """
        types = key_types(RunConfig) | (key_types(self.extras_type) if self.extras_type else {})
        types |= {f"first_stage.{key}": kind for key, kind in types.items()}
        for index, argument in enumerate(arguments):
            if not _OVERRIDE_START.match(argument):
                fix = _suggest_syntax(arguments, index, types)
                raise UserError(f"{argument!r} is not a setting. {fix}")
        overrides = []
        for argument in arguments:
            key, _, value = argument.lstrip("+").partition("=")
            if key.startswith("~"):  # Hydra's way to unset a key
                key, value = key[1:], "null"
            if key == "experiment":
                overrides.append(f"{key}={self._register_experiments(value)}")
            elif key == "objective":  # added last, so that it wins over an experiment's keys
                overrides = [
                    earlier for earlier in overrides if not earlier.startswith("+objective=")
                ]
                overrides.append(f"+objective={value}")
            elif key in _GROUPS or "/" in key:
                overrides.append(f"{key}={'none' if value == 'null' else value}")
            elif key in ("hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir"):
                raise UserError(f"{key} does nothing here. Set run_dir.")
            elif key.startswith("hydra."):
                overrides.append(argument)
            elif key not in types and (key in ADVICE or not _is_valid_override(f"{key}={value}")):
                # Probably a misspelt key with a text value. Quote it, so that the schema can
                # suggest the right key.
                overrides.append(to_hydra(key, value, str, sweeping=False))
            else:
                overrides.append(to_hydra(key, value, types.get(key), sweeping))
        if self.config_dir:
            overrides.append("hydra.searchpath=" + quote([f"file://{self.config_dir}"]))
        return overrides

    def settings(self, overrides: Sequence[str]) -> Settings:
        """Returns the settings from the chosen groups and the translated `overrides`."""
        given = {}
        for override in map(parse, overrides):
            given[override.key_or_group] = override.value()
            if override.is_sweep_override():
                raise UserError(
                    f"{override.key_or_group} has several values. Add --multirun to run a job "
                    "for each, or write a list as [a,b]."
                )
        check_no_ignored_keys(self.command, given)
        with self.hydra():
            composed = hydra.compose(self.config_name, list(overrides))
            settings = upgrade_user_settings(_resolve_interpolations(composed))
        settings.pop("optimized_metric", None)  # it belongs to the sweep, not to a run
        if "experiment" in settings:
            raise UserError("The experiment's file must start with the line: # @package _global_")
        if "trainer.max_epochs" in given and "trainer.max_steps" not in given:
            settings["trainer"]["max_steps"] = None  # or the experiment's max_steps would win
        for typed, other in permutations(("warmup_steps", "warmup_ratio")):
            if given.get(f"optim.{typed}") is not None and f"optim.{other}" not in given:
                settings["optim"][other] = None  # or the experiment's value would conflict
        return settings

    @contextmanager
    def hydra(self) -> Iterator[None]:
        """Initializes Hydra with `conf/`, and turns its errors in the block into `UserError`s."""
        try:
            with hydra.initialize_config_dir(str(CONF), self.command, version_base="1.3"):
                yield
        except MissingConfigException as error:
            raise UserError(self._describe_missing_option(error)) from None
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
            raise UserError(self._describe_error(error)) from None

    def options(self, group: str) -> list[str]:
        """Returns the names that a config group such as `model` accepts."""
        folders = [folder / group for folder in (CONF, self.config_dir) if folder]
        return sorted({file.stem for folder in folders for file in folder.glob("*.yaml")})

    def _register_experiments(self, value: str) -> str:
        """Registers each YAML file in `value` with Hydra, and replaces its path by its name."""
        if Path(value).is_file() and value not in self.options("experiment"):
            return _register_experiment(Path(value))
        return re.sub(
            r"[^\[\],]+\.ya?ml(?=[\],]|$)",
            lambda path: _register_experiment(Path(path[0].strip())),
            value,
        )

    def _describe_missing_option(self, error: MissingConfigException) -> str:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        if not self.options(group) and not group.startswith("hydra/"):  # a slash in the name
            group, _, name = f"{group}/{name}".partition("/")
        options = error.options or self.options(group)
        options = [option for option in options if not option.startswith("file_")]
        if not group or not options:
            return str(error).splitlines()[0]
        is_acronym = group == "objective" and len(name) <= 4  # ppo is not a typo of dpo
        match = nearest(name, options, cutoff=0.8 if is_acronym else 0.6)
        fix = f"Did you mean {group}={match}?" if match else f"Choose from {', '.join(options)}."
        if group == "objective" and not match:
            fix += " docs/extending.md shows how to write your own."
        if group == "model" and not match:
            any_model = "For a hub id or a folder, write model=auto model.pretrained=NAME."
            fix = any_model if "/" in name else f"{fix} {any_model}"
        return f"There is no {group}={name}. {fix}"

    def _describe_error(self, error: BaseException) -> str:
        message = str(error).strip()
        if unknown := re.search(r"Could not override '([\w@]+/[\w/@]+)'", message):
            if unknown[1] == "model/connector":
                return (
                    "This model has its own connector. model/connector= goes with "
                    "model=composed or model=perceiver_tiny."
                )
            groups = ", ".join([*_GROUPS, "model/connector", "hydra/launcher"])
            return f"There is no group {unknown[1]}. The groups are {groups}."
        if isinstance(error, yaml.YAMLError):
            return f"Cannot read a config file: {' '.join(message.split())}"
        if isinstance(error, OmegaConfBaseException) and error.full_key:
            return f"{error.full_key}: {message.splitlines()[0]}"
        cause = f": {str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""
        return message.splitlines()[0] + cause


def _suggest_syntax(arguments: Sequence[str], index: int, types: dict[str, Any]) -> str:
    """Suggests a fix for the argument at `index`, the first that is not `key=value`."""
    word = arguments[index]
    key, _, value = arguments[index - 1].lstrip("+").partition("=") if index else ("", "", "")
    if word.lower().endswith((".yaml", ".yml")):
        return f"Give a file of settings as {shlex.quote(f'experiment={word}')}"
    if word.startswith("-") and (advice := advice_for(word.lstrip("-").partition("=")[0])):
        return f"Write key=value, with no dashes. {advice}"
    if is_text(types.get(key)) or value.count("[") > value.count("]"):
        rest = takewhile(lambda later: not _OVERRIDE_START.match(later), arguments[index:])
        joined = " ".join([value, *rest]).strip()
        fix = f"If it belongs to {key}, use quotes: {key}={shlex.quote(joined)}"
        takes_list = get_origin(types.get(key)) is tuple and not value.startswith("[")
        return f"{fix} or, for several, {key}=[a,b]" if takes_list else fix
    if word.startswith("-"):
        return "Write key=value, with no dashes. --help lists the options."
    return "Write key=value, with no spaces."


def _register_experiment(path: Path) -> str:
    """Registers a YAML file with Hydra as an experiment, and returns the name that it gets."""
    path = path.expanduser().absolute()
    if not path.is_file():
        raise UserError(f"experiment: there is no file {path}.")
    content = load_yaml(path)
    if "defaults" not in content and OmegaConf.select(content, "model.family"):
        content.defaults = [{"override /model": "auto"}]  # the file defines the whole model
    name = f"file_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    ConfigStore.instance().store(name, content, group="experiment", package="_global_")
    return name


def _resolve_interpolations(composed: DictConfig) -> Settings:
    """Returns the settings with `${...}` resolved. It may name a key only `config.yaml` has."""

    def keep_given_keys(given: Any, values: Any) -> Any:
        if isinstance(given, dict) and isinstance(values, dict):
            return {key: keep_given_keys(item, values[key]) for key, item in given.items()}
        return values

    given: Any = OmegaConf.to_container(composed)
    if not re.search(r"\$\{|\?\?\?", str(given)):
        return given
    with_defaults = OmegaConf.create(overlay(packaged_settings("config"), given))
    return keep_given_keys(
        given, OmegaConf.to_container(with_defaults, resolve=True, throw_on_missing=True)
    )


def _is_valid_override(override: str) -> bool:
    """Returns whether Hydra parses `override`, and would not mistake a sentence for a sweep."""
    try:
        return not parse(override).is_sweep_override() or " " not in override
    except UserError:
        return False
