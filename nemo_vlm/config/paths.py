"""Makes a config's paths absolute, and chooses the default run and cache folders."""

import glob
import json
import os
import re
import secrets
import time
from pathlib import Path

from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.hub import SCHEME
from nemo_vlm.config.schema import Settings
from nemo_vlm.config.spellings import section
from nemo_vlm.config.tools import WITH_TOOLS


def resolve_paths(settings: Settings) -> None:
    """Makes every path in `settings` absolute, in place, and raises if an input does not exist."""
    for key in ("run_dir", "cache_dir"):
        if settings.get(key) is not None:
            settings[key] = str(absolute(settings[key]))
    model, data = section(settings, "model"), section(settings, "data")
    objective = section(settings, "objective")
    for owner in (model, section(model, "vision"), section(model, "decoder"), objective):
        for key in ("teacher",) if owner is objective else ("pretrained", "tokenizer"):
            name = owner.get(key)
            if not isinstance(name, str) or name in ("", "bytes"):
                continue
            if absolute(name).exists():  # or else it is a hub id
                owner[key] = str(absolute(name))
    if isinstance(model.get("add_tokens"), str):
        model["add_tokens"] = _read_tokens(model["add_tokens"])
    for split in ("train", "val"):
        for source in data.get(split) or ():
            if not source["path"].startswith(SCHEME):
                source["path"] = _resolve_data_path(f"data.{split}", source["path"])
                require(not source.get("commit"), f"data.{split}: only {SCHEME} has a commit.")
    if data.get("media_root") is not None:
        data["media_root"] = str(absolute(data["media_root"]))
        if not Path(data["media_root"]).is_dir():
            raise UserError(f"data.media_root: there is no folder {data['media_root']}.")
    if data.get("chat_template") is not None:
        data["chat_template"] = _read_template(data["chat_template"])
    if (generation := section(settings, "generation")).get("json_schema") is not None:
        generation["json_schema"] = _read_schema(generation["json_schema"])


def default_run_dir(command: str) -> str:
    """Names a new folder under runs/, after the job under SLURM so that a requeue resumes."""
    job, name = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_JOB_NAME", "slurm")
    if job and not is_interactive_job():  # one shell starts many different runs
        folder = f"{re.sub(r'[^0-9A-Za-z_.-]+', '_', name)}-{job}"
    else:
        folder = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}-{secrets.token_hex(2)}"
    return str(absolute("runs") / (folder if command == "train" else f"{folder}-{command}"))


def is_interactive_job() -> bool:
    """Returns whether SLURM gave this allocation to a person's shell, and not to a batch script."""
    has_terminal = "SLURM_PTY_PORT" in os.environ and os.environ.get("ENVIRONMENT") != "BATCH"
    return has_terminal or os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")


def default_cache_dir() -> str:
    """Returns the `nemo-vlm` folder under XDG_CACHE_HOME, or under ~/.cache."""
    return str(absolute(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "nemo-vlm")


def with_literal_brackets(pattern: str) -> str:
    """Escapes `[` in each component of a glob where the literal name matches an existing path."""
    parts = pattern.split("/")
    for index, part in enumerate(parts):
        if "[" in part:
            literal = part.replace("[", "[[]")
            if any(glob.iglob("/".join([*parts[:index], literal]), recursive=True)):  # noqa: PTH207
                parts[index] = literal
    return "/".join(parts)


def _resolve_data_path(key: str, name: str) -> str:
    """Returns a file, folder or glob as an absolute path, and raises if nothing matches it."""
    if re.match(r"\w+://", name):
        raise UserError(
            f"{key}: {name} is a web address. Download the files first, or name a data set on the "
            f"Hub as {SCHEME}org/name."
        )
    if not name:
        raise UserError(f"{key} is empty. Give a file, a folder or a glob.")
    path = absolute(name)
    if path.exists():
        return str(path)
    # Escape the working directory, whose name is not part of the pattern.
    pattern = os.path.join(glob.escape(str(Path.cwd())), os.path.expanduser(name))  # noqa: PTH111, PTH118
    if any(glob.iglob(with_literal_brackets(pattern), recursive=True)):  # noqa: PTH207
        return os.path.normpath(pattern)
    raise UserError(f"{key}: no file or folder matches {path}.")


def _read_template(text: str) -> str:
    """Returns a chat template, given itself or its file, so a saved config needs no other file."""
    if "{{" in text or "{%" in text or text == WITH_TOOLS:
        return text
    try:
        content = absolute(text).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError):
        raise UserError(
            f"data.chat_template: {text} is neither a Jinja template nor a UTF-8 file."
        ) from None
    if not text.endswith(".json"):
        return content
    try:  # as in a model's chat_template.json or tokenizer_config.json
        return json.loads(content)["chat_template"] + ""  # a TypeError unless it is text
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f'data.chat_template: {text} has no "chat_template" text. Name a file that has one.'
        ) from None


def _read_schema(text: str) -> str:
    """Returns a JSON Schema, given itself or its file, so a saved config needs no other file."""
    if text.lstrip().startswith("{"):
        return text
    try:
        content = absolute(text).read_bytes()
        return content.decode(json.detect_encoding(content))
    except (OSError, ValueError):
        raise UserError(
            f"generation.json_schema: {text!r:.200} is neither a JSON object nor a file of JSON."
        ) from None


def _read_tokens(name: str) -> list[str]:
    """Returns the tokens in a file, which has one on each line or is a JSON list."""
    try:
        text = absolute(name).read_text(encoding="utf-8-sig")
        lines = [line.strip() for line in text.split("\n") if line.strip()]
        tokens = json.loads(text) if name.lower().endswith(".json") else lines
    except (OSError, ValueError):
        tokens = []
    require(
        isinstance(tokens, list) and tokens and all(isinstance(token, str) for token in tokens),
        f"model.add_tokens: cannot read tokens from a file {name}. Give a UTF-8 file with a token "
        "on each line, a .json file with a list, or a list: 'model.add_tokens=[<a>,</a>]'.",
    )
    return tokens


def absolute(name: str | Path) -> Path:
    """Returns an absolute path with `~` expanded. Symbolic links are not resolved."""
    return Path(os.path.abspath(os.path.expanduser(name)))  # noqa: PTH100, PTH111
