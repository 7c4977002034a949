"""The `nemo-vlm-train` command."""

from nemo_vlm.cli.app import command
from nemo_vlm.cli.launcher.training import launch_training
from nemo_vlm.config.run import RunConfig
from nemo_vlm.parallel.importing import importing_megatron


@command("train")
def main(config: RunConfig) -> int:
    """Train a vision-language model. With no settings, a tiny one learns to read digits.

    examples:
      nemo-vlm-train model=auto model.pretrained=HuggingFaceTB/SmolVLM-256M-Instruct \\
          data.train=train.jsonl data.val=val.jsonl peft=lora
      nemo-vlm-train trainer.devices=4 strategy.tensor_model_parallel_size=2
      nemo-vlm-train experiment=my_recipe.yaml run_dir=runs/mine   (run it again to resume)
      nemo-vlm-train --multirun optim.lr=1e-3,3e-3
    """
    return launch_training(config, _train)


def _train(config: RunConfig) -> int:
    """Imports and runs the training on one rank, and returns the exit status."""
    with importing_megatron():
        from nemo_vlm.cli.stages import train_stages

    return train_stages(config)
