"""nemo-vlm-export: a run or checkpoint as a Hugging Face folder."""

from dataclasses import dataclass
from pathlib import Path

from nemo_vlm.commands.app import command
from nemo_vlm.config.errors import UserError
from nemo_vlm.config.run import RunConfig
from nemo_vlm.families.sources import locate


@dataclass(frozen=True)
class ExportOptions:
    out: Path
    merge: bool = True


@command("export", ExportOptions)
def main(config: RunConfig, options: ExportOptions) -> None:
    """Write a run's newest checkpoint, or any other, as a Hugging Face folder.

    nemo-vlm-export model.pretrained=runs/my-run out=my-model

    A LoRA is merged in; merge=false writes a PEFT adapter instead.
    """
    if not config.model.pretrained:
        raise UserError("Name the run or checkpoint to export with model.pretrained=.")
    source = locate(config.model.pretrained)
    if not (options.merge or source.is_checkpoint):
        raise UserError(f"{source.reference} is not a LoRA run. Leave out merge=false.")

    from nemo_vlm.hf.adapter import serving_advice
    from nemo_vlm.hf.export import export, export_folder

    if source.is_checkpoint:
        export(source.folder, options.out, options.merge)
    else:
        export_folder(config.model, source, options.out)
    print(f"Exported {source.address} to {options.out}")
    if not options.merge:
        print(serving_advice(options.out))
