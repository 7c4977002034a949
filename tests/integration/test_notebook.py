"""Runs the example notebook in a Jupyter kernel, then more cells in the same kernel."""

import ast
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import nbformat
import psutil
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

from tests.support.commands import read_metrics

NOTEBOOK = Path(__file__).parents[2] / "examples/notebook.ipynb"


class Kernel:
    """A running kernel, and the notebook that collects its outputs."""

    def __init__(self, client, folder):
        self.client, self.folder, self.cells = client, folder, client.nb.cells

    def run(self, source):
        """Runs a new cell, and returns it."""
        self.cells.append(cell := nbformat.v4.new_code_cell(source))
        return self.client.execute_cell(cell, len(self.cells) - 1)

    def value(self, expression):
        return ast.literal_eval(printed(self.run(f"print(repr(({expression})))")))

    @property
    def process(self):
        return psutil.Process(self.client.km.provisioner.pid)


def printed(cell):
    """Returns what a cell wrote to stdout."""
    return "".join(output.text for output in cell.outputs if output.get("name") == "stdout")


@contextmanager
def start_kernel(notebook, folder):
    # ipykernel captures less output when it sees pytest's variable.
    env = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    env["IPYTHONDIR"] = str(folder / ".ipython")
    client = NotebookClient(notebook, timeout=900)
    with client.setup_kernel(cwd=str(folder), env=env):
        for index, cell in enumerate(notebook.cells):
            client.execute_cell(cell, index)
        yield Kernel(client, folder)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """A kernel that has run the whole example."""
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    with start_kernel(notebook, tmp_path_factory.mktemp("notebook")) as kernel:
        yield kernel


def losses(run_dir):
    return [row["train/loss"] for row in read_metrics(run_dir)]


def wait_for_steps(run_dir):
    metrics, deadline = run_dir / "metrics.jsonl", time.monotonic() + 600
    while not (metrics.exists() and metrics.read_text().count("\n") > 3):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_example_is_valid_and_has_no_stored_outputs():
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def test_the_model_learns_and_every_way_of_asking_agrees(kernel):
    accuracy = kernel.value('result.metrics["val/exact_match"]')
    assert accuracy > 0.8
    assert kernel.value("1 - len(mistakes) / len(val)") == pytest.approx(accuracy)
    pairs = kernel.value('[(row["prediction"], row["reference"]) for row in scores.predictions]')
    assert kernel.value("[reply.text for reply in replies]") == [said for said, _ in pairs[:3]]
    same_parity = [said.isdecimal() and (int(said) - int(true)) % 2 == 0 for said, true in pairs]
    assert kernel.value('scores.metrics["val/parity"]') == pytest.approx(
        sum(same_parity) / len(pairs)
    )


def test_the_ranks_output_appears_below_its_cell(kernel):
    cells = {cell.id: printed(cell) for cell in kernel.cells if cell.cell_type == "code"}
    assert "step 1/300" in cells["train"]
    assert "Generating their answers" in cells["evaluate"]
    assert "2 processes" in cells["objective"] and "step 1/10" in cells["objective"]


def test_two_ranks_train_the_notebooks_objective_as_one_does(kernel):
    kernel.run("alone = nemo_vlm.train(*more, *smoothing, train=train, val=val)")
    two, one = (Path(kernel.value(f"str({name}.run_dir)")) for name in ("smoothed", "alone"))
    assert len(losses(two)) == 10
    assert "train/smoothed_loss" in read_metrics(two)[-1]
    assert losses(two) == pytest.approx(losses(one), rel=1e-5)


def test_a_second_trainer_on_one_rank_has_the_same_losses_and_its_module_answers(kernel):
    kernel.run(
        "again, module = LossHistory(), nemo_vlm.VLMModule(config)\n"
        "trainer = L.Trainer(strategy=nemo_vlm.MegatronStrategy(), devices=1, callbacks=[again])\n"
        "trainer.fit(module, nemo_vlm.VLMDataModule(config, train=train, val=val))"
    )
    two, one = kernel.value("history.losses, again.losses")
    assert len(two) == 10
    assert two == pytest.approx(one, rel=1e-5)
    answers = kernel.value('[m.ask(QUESTION, image=val[0]["image"]) for m in (module, model)]')
    assert answers == ["0", "0"]


def test_two_ranks_continue_from_a_checkpoint_with_a_module_of_the_notebook(kernel):
    kernel.run(
        "import torch\n"
        "torch.set_num_threads(2)  # these threads would not survive a fork\n"
        "torch.ones(999, 999) @ torch.ones(999, 999)\n"
        "class Noting(nemo_vlm.VLMModule):\n"
        "    def on_train_batch_end(self, *_):\n"
        "        steps.append(self.global_step)\n"
        "steps = []\n"
        "trainer = L.Trainer(strategy=nemo_vlm.MegatronStrategy(), devices=2, max_steps=12)\n"
        "data = nemo_vlm.VLMDataModule(config, train=train, val=val)\n"
        "trainer.fit(Noting(config), data, ckpt_path=best.best_model_path)"
    )
    assert kernel.value("steps") == [11, 12]


def test_a_mistake_raises_a_user_error(kernel):
    with pytest.raises(CellExecutionError) as raised:
        kernel.run('nemo_vlm.train("experiment=debug", train=[train[0] | {"image": "gone.png"}])')
    assert raised.value.ename == "UserError"
    assert "gone.png" in raised.value.evalue


def test_interrupting_the_kernel_saves_and_the_cell_then_resumes(kernel):
    source = 'nemo_vlm.train("experiment=digits", "run_dir=runs/stopped", train=train, val=val)'
    run_dir, process = kernel.folder / "runs/stopped", kernel.process

    def interrupt():
        wait_for_steps(run_dir)
        os.killpg(process.pid, signal.SIGINT)  # as Jupyter's stop button does

    with ThreadPoolExecutor() as pool, pytest.raises(CellExecutionError) as raised:
        pool.submit(interrupt)
        kernel.run(source)
    assert raised.value.ename == "KeyboardInterrupt"
    step = len(losses(run_dir))
    assert step < 300
    assert (run_dir / f"checkpoints/step-{step}").is_dir()
    kernel.run(source)
    assert losses(run_dir) == pytest.approx(losses(kernel.folder / "runs/notebook"), rel=1e-5)


def test_the_ranks_end_when_the_kernel_is_killed(tmp_path):
    with start_kernel(nbformat.v4.new_notebook(), tmp_path) as kernel:
        process = kernel.process
        settings = ["experiment=debug", "trainer.devices=2", "trainer.max_steps=1000000"]
        settings += ["generation.max_new_tokens=2", "run_dir=run"]
        kernel.client.kc.execute(f"import nemo_vlm; nemo_vlm.train(*{settings})")
        wait_for_steps(tmp_path / "run")
        children = process.children(recursive=True)
        process.kill()
        _, alive = psutil.wait_procs(children, timeout=60)
        for child in alive:
            child.kill()
    assert len(children) > 2 and not alive
