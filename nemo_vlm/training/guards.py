"""What stops a run that has gone wrong: gradients that are not finite, and too much bad data."""

import logging
from collections.abc import Iterable
from typing import Any

from nemo_vlm.config.errors import UserError
from nemo_vlm.config.run import RunConfig
from nemo_vlm.data.conversation import Problem
from nemo_vlm.data.dataset import Dataset
from nemo_vlm.data.faults import first_causes
from nemo_vlm.data.loader import Step
from nemo_vlm.parallel import collectives

logger = logging.getLogger(__name__)

_SAMPLES_NAMED = 64


class Guards:
    """Every rank calls each method together, and all raise together."""

    def __init__(self, config: RunConfig, dataset: Dataset) -> None:
        self.config, self.dataset = config, dataset
        self.skipped_in_a_row = 0
        self.found_bad: list[Problem] = []  # by decoding, beyond those that start-up rejected

    def name_samples(self, step: Step) -> None:
        own = [sample.index for pack in step.packs for sample in pack.samples]
        indexes = sorted({index for found in collectives.gather(own) for index in found})
        places = (self.dataset.problem(index, "") for index in indexes[:_SAMPLES_NAMED])
        lines: dict[str, list[str]] = {}
        for place in places:
            lines.setdefault(place.file, []).append(str(place.line))
        logger.warning(
            "Step %d is skipped: its loss or gradient is not finite. Its samples: %s%s",
            step.number + 1,
            "; ".join(f"{file} line {', '.join(numbers)}" for file, numbers in lines.items()),
            " and more" if len(indexes) > _SAMPLES_NAMED else "",
        )

    def count_skipped(self, step: Step) -> None:
        self.skipped_in_a_row += 1
        if self.skipped_in_a_row >= self.config.trainer.max_nonfinite_steps:
            raise UserError(
                f"The loss or gradient was not finite in {self.skipped_in_a_row} steps in a row, "
                f"up to step {step.number + 1}. None of them changed the weights. Lower optim.lr, "
                "use trainer.precision=bf16-mixed or 32, or look at the samples named above."
            )

    def note_bad(self, problems: Iterable[Problem]) -> None:
        """Counts bad samples. Those that stop the run are not kept, as the user may mend them."""
        found = {(problem.file, problem.line): problem for problem in (*self.found_bad, *problems)}
        bad, allowed = [*found.values(), *self.dataset.problems], self.config.data.max_bad_fraction
        if len(bad) > allowed * self.dataset.records:
            raise UserError(
                f"{len(bad)} of the {self.dataset.records} samples of data.train are bad, more "
                f"than data.max_bad_fraction={allowed} allows. Mend them or raise it; "
                f"nemo-vlm-check-data lists them all.\n{first_causes(bad)}"
            )
        self.found_bad = list(found.values())

    def state_dict(self) -> dict[str, Any]:
        found = [vars(problem) for problem in self.found_bad]
        return {"skipped_in_a_row": self.skipped_in_a_row, "found_bad": found}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skipped_in_a_row = state["skipped_in_a_row"]
        self.found_bad = [Problem(**problem) for problem in state["found_bad"]]
