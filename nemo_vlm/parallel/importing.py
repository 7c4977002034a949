"""Shortens the import of megatron-core."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from nemo_vlm.imports import hiding, without_garbage_collection


@contextmanager
def importing_megatron() -> Iterator[None]:
    """Imports megatron-core quickly. Put the imports of the modules that need it in the block."""
    if "megatron.core" in sys.modules:
        yield
        return
    with without_garbage_collection():
        # It would import wandb, for timers that we do not use. That takes a second.
        with hiding("wandb"):
            import megatron.core  # noqa: F401
        yield
