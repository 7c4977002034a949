"""Lists what users call, each beside the script that they would run instead."""

import sys
from dataclasses import dataclass
from pathlib import Path

SCALES = (1, 10)
# The sizes of the small inputs.
RECORDS = 4  # that a model answers or trains on
CHECKED = 100  # records that are only read
LOGGED_STEPS = 10_000

PROMPT = "What is in this picture?"
NEW_TOKENS = 24
ONE_TILE = "data.max_pixels=262144"
LORA = ("experiment=smolvlm_lora", "model=auto", "data.global_batch_size=4")

Command = tuple[str, ...]


@dataclass(frozen=True)
class Case:
    name: str
    size: str
    ours: Command
    peer_name: str = ""
    peer: Command = ()
    same_output: bool = False  # whether both must print the same text


def cases(model: str, inputs: Path, scale: int) -> list[Case]:
    """Returns every case, on inputs that are `scale` times the small ones."""
    pretrained, limit = f"model.pretrained={model}", f"generation.max_new_tokens={NEW_TOKENS}"
    photo, run = inputs / f"photo-{scale}.jpg", inputs / f"lora-{scale}"
    few, many = (inputs / f"{count * scale}.jsonl" for count in (RECORDS, CHECKED))
    megapixels, weights = f"{1.2 * scale:g} megapixels", f"{0.26 * scale:g}B weights"
    few_records, many_records = f"{RECORDS * scale} records", f"{CHECKED * scale:,} records"

    asking = (f"image={photo}", f"prompt={PROMPT}", limit)
    answering = (pretrained, f"data.val={few}", ONE_TILE, limit)
    training = (*LORA, pretrained, f"data.train={few}")
    reading = (*LORA, pretrained, f"data.train={many}")
    layout = ("trainer.devices=2", f"verify.steps={3 * scale}")

    ask = "transformers", _peer("ask", model, photo, PROMPT, NEW_TOKENS)
    answer = "transformers", _peer("answer", model, few, NEW_TOKENS)
    train = "TRL", _peer("train", model, few, "merge")
    fit = "TRL", _peer("train", model, few, "adapter")
    # This update is too small for 16 bits, so by default we keep it in float32, and peft loses it.
    merge = "peft, in float32", _peer("merge", f"{run}-adapter", "float32")
    rounding_merge = "peft", _peer("merge", f"{run}-adapter", "auto")
    check = "datasets", _peer("check", model, many)

    load_and_ask = (
        f"model = nemo_vlm.load({model!r}, {limit!r})\n"
        f"print(model.ask({PROMPT!r}, image={str(photo)!r}))"
    )
    own_trainer = (
        f"import lightning\nconfig = nemo_vlm.load_config(*{training})\n"
        "trainer = lightning.Trainer(strategy=nemo_vlm.MegatronStrategy(), max_epochs=1)\n"
        "trainer.fit(nemo_vlm.VLMModule(config), nemo_vlm.VLMDataModule(config))"
    )
    exporting = (f"model.pretrained={run}", "out=model")
    return [
        Case("generate", megapixels, _ours("generate", pretrained, *asking), *ask, True),
        Case("load, ask", megapixels, _python(load_and_ask), *ask, True),
        Case("generate out=", few_records, _ours("generate", *answering, "out=a.jsonl"), *answer),
        Case("evaluate", few_records, _ours("evaluate", *answering), *answer),
        Case("evaluate()", few_records, _python(f"nemo_vlm.evaluate(*{answering})"), *answer),
        Case("train", few_records, _ours("train", *training), *train),
        Case("train()", few_records, _python(f"nemo_vlm.train(*{training})"), *train),
        Case("Trainer.fit", few_records, _python(own_trainer), *fit),
        Case("export", weights, _ours("export", *exporting), *merge),
        Case(
            "export dtype=bfloat16",
            weights,
            _ours("export", *exporting, "dtype=bfloat16"),
            *rounding_merge,
        ),
        Case("export merge=false", weights, _ours("export", *exporting, "merge=false")),
        Case("check-data", many_records, _ours("check-data", *reading), *check),
        Case("plan", many_records, _ours("plan", *reading, "plan.gpus=8", "plan.gpu_memory_gb=80")),
        Case("verify", f"{3 * scale} steps", _ours("verify", *layout)),
        Case(
            "report",
            f"{LOGGED_STEPS * scale:,} steps",
            _ours("report", str(inputs / f"long-run-{scale}"), "out=report.html"),
        ),
    ]


def _ours(name: str, *arguments: str) -> Command:
    return (str(Path(sys.executable).with_name(f"nemo-vlm-{name}")), *arguments)


def _python(code: str) -> Command:
    return (sys.executable, "-c", f"import nemo_vlm\n{code}")


def _peer(name: str, *arguments: object) -> Command:
    return (sys.executable, str(Path(__file__).parent / f"peers/{name}.py"), *map(str, arguments))
