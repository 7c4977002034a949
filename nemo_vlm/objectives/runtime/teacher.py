"""Runs a frozen teacher model, in the same parallel layout as its student."""

from dataclasses import replace

from torch import Tensor

from nemo_vlm.building import build_model, load_pretrained
from nemo_vlm.checkpoint.hf.load import check_weights
from nemo_vlm.config.errors import require
from nemo_vlm.config.run import RunConfig
from nemo_vlm.data.batching.loader import StepBatch
from nemo_vlm.data.batching.pack import Pack
from nemo_vlm.data.encoding.tokenizer import Tokenizer, load_tokenizer
from nemo_vlm.models.interface import OutputHead, VisionLanguageModel
from nemo_vlm.nn.embedding import LazyLogits
from nemo_vlm.nn.weights import initialize
from nemo_vlm.parallel import collectives
from nemo_vlm.planning.stages import Workload
from nemo_vlm.resolve import teacher_config


class Teacher:
    """Loads the teacher that the student's objective names. Every rank must build it together."""

    def __init__(
        self, student: VisionLanguageModel, tokenizer: Tokenizer, workload: Workload
    ) -> None:
        config = teacher_config(student.run)
        collectives.on_rank_zero(lambda: _check_teacher(config, tokenizer))
        # torch has one FlashAttention for the whole process, so the teacher cannot pick its own.
        model = replace(config.model, attention_backend=student.attention_backend)
        self.model = build_model(replace(config, model=model), student.groups, workload).eval()
        if not model.pretrained:  # `nemo-vlm-verify` has scaled it down
            initialize(self.model.sharded_parameters, config.seed + 1)
        load_pretrained(self.model)
        self.model.check_shortcuts(None, ())
        collectives.all_gather_object(None, timeout=False)

    def logits(self, step: StepBatch) -> dict[tuple, LazyLogits]:
        """Returns each pack's logits on the last pipeline stage, keyed by the pack's samples.

        Only the final hidden states are kept, and the logits are computed from them when needed.
        """
        logits: dict[tuple, LazyLogits] = {}

        def keep(head: OutputHead, hidden: Tensor, pack: Pack, sample_mask: Tensor) -> Tensor:
            logits[pack.samples] = head.lazy_logits(hidden)
            return sample_mask

        self.model.run_packs(step.packs, step.decoded(), lambda _, out: out.values, loss=keep)
        return logits


def _check_teacher(teacher: RunConfig, student: Tokenizer) -> None:
    """Raises a `UserError` if the teacher's weights are unreadable or its token ids differ."""
    check_weights(teacher.model)
    teacher_ids = load_tokenizer(teacher.model, teacher.data).vocabulary()
    others = [token for token, id_ in student.vocabulary().items() if teacher_ids.get(token) != id_]
    require(
        not others,
        f"objective.teacher has another vocabulary: {len(others):,} of the student's tokens, such "
        f"as {min(others, default='')!r}, differ there. Choose a teacher of the student's family.",
    )
