"""Checks that a family is one folder, its presets and one entry in the registry."""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import nemo_vlm
from nemo_vlm.checkpoint.pretrained.agreement import imported_classes
from nemo_vlm.config.errors import UserError
from nemo_vlm.config.files import CONF, to_yaml
from nemo_vlm.models.registry import FAMILY_NAMES
from tests.models.families.test_smolvlm2 import tiny_smolvlm2
from tests.support.commands import read_metrics
from tests.support.config import make_config
from tests.support.published import tiny_checkpoint

OTHER_FAMILIES = [name for name in FAMILY_NAMES if name not in ("composed", "gemma4")]
ONE_STEP = (
    *("trainer.max_steps=1", "trainer.val_generate_samples=0", "checkpoint.export=false"),
    *("data.global_batch_size=2", "data.max_samples=4", "data.num_workers=0", "logger=none"),
)


@pytest.fixture
def without_gemma(tmp_path):
    """Returns a folder with a copy of the package and conf/ from which Gemma is deleted."""
    root = tmp_path / "copy"
    no_bytecode = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(nemo_vlm.__file__).parent, root / "nemo_vlm", ignore=no_bytecode)
    shutil.copytree(CONF, root / "conf")
    shutil.rmtree(root / "nemo_vlm/models/gemma4")
    for preset in [root / "conf/family/gemma4.yaml", *root.glob("conf/model/gemma4_*.yaml")]:
        preset.unlink()
    registry = root / "nemo_vlm/models/registry.py"
    lines = registry.read_text().splitlines(keepends=True)
    kept = [line for line in lines if "GEMMA4" not in line]
    assert len(lines) - len(kept) == 2  # its import and its entry
    registry.write_text("".join(kept))
    return root


def run_in(root, command, *overrides):
    """Runs `nemo-vlm-<command>` in a new process that imports the package from `root`."""
    script = (
        f"import sys; from nemo_vlm.cli import {command} as command; "
        f"assert command.__file__.startswith({str(root)!r}); sys.exit(command.main())"
    )
    return subprocess.run(
        [sys.executable, "-c", script, *overrides],
        cwd=root,
        env=os.environ | {"PYTHONPATH": str(root)},
        capture_output=True,
        text=True,
    )


def test_deleting_gemma_leaves_no_mention_outside_the_migrations(without_gemma):
    files = [file for file in without_gemma.rglob("*") if file.is_file()]
    mentions = {
        str(file.relative_to(without_gemma))
        for file in files
        if "gemma" in (file.name + file.read_text(encoding="utf-8")).lower()
    }
    assert mentions <= {"nemo_vlm/config/migrations.py"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["composed", *OTHER_FAMILIES])
def test_other_families_train_after_deleting_gemma(without_gemma, tmp_path, family):
    model = []
    if family == "transformers":
        source = tiny_checkpoint("smolvlm", tmp_path / "source")
        model = ["model=auto", f"model.pretrained={source}", "model.backend=transformers"]
    elif family != "composed":
        save = tiny_smolvlm2 if family == "smolvlm2" else partial(tiny_checkpoint, family)
        model = ["model=auto", f"model.pretrained={save(tmp_path / 'source')}"]
    result = run_in(without_gemma, "train", *model, *ONE_STEP, f"run_dir={tmp_path / 'run'}")
    assert result.returncode == 0, result.stderr
    assert [row["step"] for row in read_metrics(tmp_path / "run") if "train/loss" in row] == [1]


@pytest.mark.slow
def test_an_option_of_a_deleted_family_is_a_config_error(without_gemma):
    result = run_in(without_gemma, "plan", "model.vision.clipped_linears=true")
    assert "model.vision.clipped_linears needs a family that implements it" in result.stderr
    assert result.returncode and "Traceback" not in result.stderr


@pytest.mark.parametrize("preset", ["gemma4_26b_a4b", "qwen3_5_35b_a3b"])
def test_a_stored_config_names_built_in_layers_without_a_module_path(tmp_path, preset):
    config = make_config(tmp_path, f"model={preset}", "model.pretrained=null", command="plan")
    targets = [line for line in to_yaml(config).splitlines() if "_target_" in line]
    assert len(targets) == 2 and not any("." in line for line in targets)


def test_only_a_short_name_loads_from_a_checkpoint_without_being_named_again():
    path = "nemo_vlm.nn.moe.spec.MoESpec"
    assert imported_classes({"decoder": {"feed_forward": {"_target_": "moe"}}}) == {}
    assert imported_classes({"decoder": {"feed_forward": {"_target_": path}}}) == {
        "decoder.feed_forward": path
    }


@pytest.mark.parametrize("target", ["gated_delta_nett", "moe"])
def test_a_wrong_short_name_lists_the_built_in_mixers(tmp_path, target):
    with pytest.raises(UserError, match="built-in kinds are attention, gated_delta_net"):
        make_config(tmp_path, f"model.decoder.mixer._target_={target}")


@pytest.mark.parametrize("module", ["models.registry", "models.gemma4.spec", "config.layer_kinds"])
def test_the_registry_imports_in_any_order_and_without_torch(module):
    script = f"import sys, nemo_vlm.{module}, nemo_vlm.config.run; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
