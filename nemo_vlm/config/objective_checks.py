"""Checks that the rest of a run's settings can meet its objective's requirements."""

from nemo_vlm.config.errors import require
from nemo_vlm.config.run import RunConfig
from nemo_vlm.config.tools import ToolSettings


def check_objective(config: RunConfig) -> None:
    """Raises a `UserError` for a setting that cannot work with the objective."""
    needs, name = config.objective.requirements, f"objective={config.objective.type}"
    require(
        needs.validation_loss or config.checkpoint.keep_best != "val/loss",
        f"{name} has no val/loss. Set checkpoint.keep_best=val/reward, or another of its metrics.",
    )
    require(
        (needs.records == "conversations" and not needs.reference)
        or not (config.has_dropout or config.model.fp8_stacks),
        f"{name} compares log-probabilities, which dropout and FP8 would make noisy. Set each "
        "dropout, peft.dropout too, to 0, and each fp8 to false.",
    )
    require(
        not (ToolSettings.read(config.generation, "generation") and needs.rollouts),
        f"With {name}, validation has the tools of the rollouts. Set objective.tools or "
        "objective.environment, and leave out those of generation.",
    )
    require(
        not (config.tools and config.generation.json_schema),
        "generation.json_schema leaves the model no way to write a tool call. Set only one.",
    )
    if needs.records == "conversations":
        return
    decoder = config.model.decoder
    require(
        (decoder.can_share_prefix or needs.records == "feedback")
        and (decoder.can_generate or not needs.rollouts),
        f"{name} needs a decoder whose every mixer can share a prefix, and generate if it samples.",
    )
    require(
        config.data.split_turns is not True,
        f"data.split_turns does nothing with {name}, which takes only a record's last answer.",
    )
