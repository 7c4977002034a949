"""Callbacks that hold a run still until a test has done something to its cluster."""

import time
from pathlib import Path

from nemo_vlm.checkpoint import folders, saving
from nemo_vlm.cli.launcher.requeue import _job_id
from tests.support.faults import Fault, Pause
from tests.support.runs import inject_fault


def inject(kind, **arguments):
    """Returns the override that adds this module's callback `kind` to a run."""
    return inject_fault(kind, **arguments).replace(Fault.__module__, __name__)


class PauseInSave(Pause):
    """Pauses inside the save of `step`, while "writing" or "before the rename"."""

    def on_train_batch_start(self, trainer, *arguments):
        trainer.strategy.checkpoint_io.wait()  # let the previous save finish unharmed
        super().on_train_batch_start(trainer, *arguments)

    def inject(self, trainer, module):
        moments = {"writing": (saving, "sync_and_hash"), "before the rename": (folders, "publish")}
        owner, name = moments[self.moment]
        original = getattr(owner, name)

        def paused(*arguments):
            setattr(owner, name, original)
            Pause.inject(self, trainer, module)
            return original(*arguments)

        setattr(owner, name, paused)


class AwaitSignal(Fault):
    """Links `flag` to its SLURM job's id and waits for a stop signal, unless `flag` exists."""

    def inject(self, trainer, module):
        try:
            Path(self.flag).symlink_to(_job_id())
        except FileExistsError:
            return
        while not trainer.callbacks[-1].request.signal:
            time.sleep(0.05)
