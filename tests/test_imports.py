"""A command imports only the large libraries that it needs, and leaves the interpreter intact."""

import gc
import subprocess
import sys
import weakref

import pytest

from nemo_vlm.imports import hiding, without_garbage_collection

SCRIPT = """
import sys
from nemo_vlm.parallel.importing import importing_megatron

def imported():
    print(*sorted({"lightning", "megatron", "wandb"} & set(sys.modules)))

import nemo_vlm.checkpoint.hf.export
imported()
with importing_megatron():
    import nemo_vlm.cli.bulk_generation, nemo_vlm.cli.evaluate_job
imported()
import wandb
imported()
"""


@pytest.mark.slow
def test_exporting_needs_no_megatron_and_answering_no_lightning_or_wandb():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.stdout.splitlines() == ["", "megatron", "megatron wandb"], result.stderr


def test_a_hidden_package_is_the_same_module_afterwards():
    with hiding("weakref"), pytest.raises(ImportError):
        __import__("weakref")
    assert sys.modules["weakref"] is weakref


@pytest.mark.parametrize("prepare", [gc.unfreeze, gc.freeze])  # Python 3.12 starts with a freeze
def test_a_users_garbage_is_still_collected_after_an_import(prepare):
    class Cycle:
        pass

    prepare()
    cycle = Cycle()
    cycle.itself, reference = cycle, weakref.ref(cycle)
    try:
        with pytest.raises(ImportError), without_garbage_collection():
            assert not gc.isenabled()
            raise ImportError
        del cycle
        gc.collect()
        assert gc.isenabled() and reference() is None
    finally:
        gc.freeze()
