"""What reaches the terminal: our own messages, users' warnings and everybody's errors."""

import logging
import os
import sys
import warnings

from nemo_vlm.training.printable import printable

DEPENDENCIES = (
    "apex",
    "huggingface_hub",
    "lightning",
    "lightning_utilities",
    "megatron",
    "torch",
    "transformer_engine",
    "transformers",
    "wandb",
)
# These libraries set up their own handlers when they are imported, and read their level here.
_QUIET_ENVIRONMENT = {
    "HF_HUB_VERBOSITY": "error",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "TORCH_LOGS": "-all",
    "TRANSFORMERS_VERBOSITY": "error",
}


def calm() -> None:
    """Sets up logging for a command. `NEMO_VLM_VERBOSE=1` lets the dependencies speak too."""
    root = logging.getLogger()
    if not any(isinstance(handler, _Terminal) for handler in root.handlers):
        root.addHandler(_Terminal())
    logging.getLogger("nemo_vlm").setLevel(logging.INFO)
    if _verbose():
        return
    for name, value in _QUIET_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if _rank() != 0 or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    for name in list(root.manager.loggerDict):  # of libraries that are already imported
        if _is_dependency(name):
            for handler in logging.getLogger(name).handlers:
                handler.addFilter(_worth_showing)
    warnings.filterwarnings("ignore", module=rf"({'|'.join(DEPENDENCIES)})(\.|$)")
    # A library blames its deprecations on the caller, and users can do nothing about ours.
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"nemo_vlm\.")
    if _rank() != 0:
        warnings.simplefilter("ignore")


def _verbose() -> bool:
    return os.environ.get("NEMO_VLM_VERBOSE", "0") not in ("", "0")


def _rank() -> int:
    return int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0)


def _is_dependency(logger_name: str) -> bool:
    return logger_name.partition(".")[0] in DEPENDENCIES


def _worth_showing(record: logging.LogRecord) -> bool:
    if record.levelno >= logging.ERROR or _verbose():
        return True
    return _rank() == 0 and not _is_dependency(record.name)


class _Terminal(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.addFilter(_worth_showing)

    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        rank = f"[rank {_rank()}] " if _rank() else ""
        try:
            # Looked up each time: while there is a progress bar, it stands in for stderr.
            sys.stderr.write(f"{rank}{label}{printable(self.format(record))}\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)
