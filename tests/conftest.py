import os
from pathlib import Path

import pytest

# One thread: ranks are forked from the test process, and OpenMP's threads do not survive a fork.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"


def pytest_configure(config):
    """Only `-m gpu` sees the GPUs. The other tests fork their ranks, which CUDA forbids."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Keeps the default cache_dir out of the user's home, and their downloads where they are."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def hub():
    """`hub(id)` is the local folder of a real model. The test skips if it cannot be had."""
    from huggingface_hub import snapshot_download

    def download(model_id):
        try:
            folder = snapshot_download(
                model_id,
                allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model"],
                ignore_patterns=["*/*"],
            )
        except Exception as error:  # each way of being offline has its own type
            pytest.skip(f"cannot download {model_id}: {type(error).__name__}")
        return Path(folder)

    return download
