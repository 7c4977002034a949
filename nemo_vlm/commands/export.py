"""nemo-vlm-export: a run or checkpoint as a Hugging Face folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nemo_vlm.commands.app import command
from nemo_vlm.config.errors import UserError
from nemo_vlm.config.run import RunConfig
from nemo_vlm.families.settings import trained_with
from nemo_vlm.families.sources import locate
from nemo_vlm.launcher.console import announce_imports


@dataclass(frozen=True)
class ExportOptions:
    out: Path
    merge: bool = True
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"


@command("export", ExportOptions)
def main(config: RunConfig, options: ExportOptions) -> None:
    """Write a run's newest checkpoint, or any other, as a Hugging Face folder.

    nemo-vlm-export model.pretrained=runs/my-run out=my-model

    A LoRA is merged in; merge=false writes a PEFT adapter instead. The weights get a dtype that
    keeps the training, unless dtype= names one.
    """
    if not config.model.pretrained:
        raise UserError("Name the run or checkpoint to export with model.pretrained=.")
    source = locate(config.model.pretrained)
    if not (options.merge or source.is_checkpoint):
        raise UserError(f"{source.reference} is not a LoRA run. Leave out merge=false.")

    announce_imports()
    from nemo_vlm.hf.adapter import serving_advice
    from nemo_vlm.hf.export import export, export_folder
    from nemo_vlm.hf.serving import input_advice

    if source.is_checkpoint:
        advice = export(source.folder, options.out, options.merge, options.dtype)
    else:
        advice = export_folder(config.model, source, options.out, options.dtype)
    print(f"Exported {source.address} to {options.out}")
    if not options.merge:
        advice = serving_advice(options.out)
    is_ours = bool(trained_with(source, config.model.family))
    inputs = input_advice(config.model, config.data) if is_ours else ""
    for text in filter(None, (advice, inputs)):
        print(text)
