import gc
import os
import sys
from pathlib import Path

import pytest

# One thread: ranks are forked from the test process, and OpenMP's threads do not survive a fork.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["USE_HUB_KERNELS"] = "0"  # beside a GPU, transformers would download some
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"


def pytest_configure(config):
    """Only `-m gpu` sees the GPUs. The other tests fork their ranks, which CUDA forbids."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from walking over all that importing torch creates."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Keeps the default cache_dir out of the user's home, and their downloads where they are."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _no_process_group():
    """Fails a test that leaves a process group here. Every later fork would hang in it."""
    yield
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_initialized() and dist.get_backend() == "gloo":
        dist.destroy_process_group()
        pytest.fail("Run code that starts torch.distributed in a fork, with `in_a_fork`.")


@pytest.fixture(scope="session")
def hub():
    """`hub(id)` is the local folder of a real model. Without a network, the test skips."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    def download(model_id):
        try:
            folder = snapshot_download(
                model_id,
                allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model"],
                ignore_patterns=["*/*"],
            )
        except LocalEntryNotFoundError as error:
            if isinstance(error.__cause__, HfHubHTTPError):  # the hub was reached, and refused
                raise
            pytest.skip(f"there is no network to download {model_id}")
        return Path(folder)

    return download
