"""Filters terminal output down to our messages, warnings from user code, and all errors."""

import logging
import os
import sys
import warnings
from pathlib import Path

from nemo_vlm.printable import PipeSafeStream, printable

DEPENDENCIES = (
    "apex",
    "bitsandbytes",
    "huggingface_hub",
    "lightning",
    "lightning_utilities",
    "megatron",
    "submitit",
    "torch",
    "transformer_engine",
    "transformers",
    "wandb",
)


def configure_console() -> None:
    """Sets up a command's logging. `NEMO_VLM_VERBOSE=1` also shows the dependencies' messages."""
    for name in ("stdout", "stderr"):
        # Python has None for a stream that was closed from the start, as by `>&-`.
        stream = getattr(sys, name) or Path(os.devnull).open("w")  # noqa: SIM115
        if not isinstance(stream, PipeSafeStream):
            setattr(sys, name, PipeSafeStream(stream))
    root = logging.getLogger()
    if not any(isinstance(handler, _StderrHandler) for handler in root.handlers):
        root.addHandler(_StderrHandler())
    logging.getLogger("nemo_vlm").setLevel(logging.INFO)
    if os.environ.get("NEMO_VLM_VERBOSE", "0") not in ("", "0"):
        return
    root.addFilter(_should_show)
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    if _rank() != 0 or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    root.manager.setLoggerClass(_FilteredLogger)
    for logger in root.manager.loggerDict.values():
        if isinstance(logger, logging.Logger):
            logger.addFilter(_should_show)
    warnings.filterwarnings("ignore", module=rf"({'|'.join(DEPENDENCIES)})(\.|$)")
    # Libraries attribute a deprecation warning to the caller, and users cannot fix our calls.
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"nemo_vlm\.")
    if _rank() != 0:
        warnings.simplefilter("ignore")


def announce_imports() -> None:
    """Tells the user that the slow imports are starting, as they have no progress bar."""
    if "torch" not in sys.modules:
        logging.getLogger(__name__).info("Loading PyTorch and megatron-core...")


def _rank() -> int:
    """Returns the global rank from the environment, or 0 if it is unset."""
    return int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0)


def _should_show(record: logging.LogRecord) -> bool:
    """Passes all errors. Other records pass only on rank 0, and not from a dependency."""
    if record.levelno >= logging.ERROR:
        return True
    return _rank() == 0 and record.name.partition(".")[0] not in DEPENDENCIES


class _FilteredLogger(logging.Logger):
    """A logger with a built-in filter, as libraries set their levels and handlers on import."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.addFilter(_should_show)


class _StderrHandler(logging.Handler):
    """Writes log records to stderr, with the rank and level in front and control codes escaped."""

    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        rank = f"[rank {_rank()}] " if _rank() else ""
        try:
            # Look up sys.stderr each time, because a progress bar replaces it while it is shown.
            sys.stderr.write(f"{rank}{label}{printable(self.format(record))}\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)
