"""Each notebook in a real kernel, at a small size, with every cell run twice."""

import json
import math
import os
import sys
import tempfile

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpec
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook
from safetensors.torch import load_file

from tests.commands import REPOSITORY, SMALL, column

pytestmark = pytest.mark.slow

NOTEBOOKS = REPOSITORY / "notebooks"
# The notebooks set the length and the previews themselves.
OVERRIDES = {key: value for key, value in SMALL.items() if not key.startswith(("trainer.max_steps", "preview."))}


class ThisPython(AsyncKernelManager):
    """Whatever kernels the user has installed, this one runs in the tests' environment."""

    @property
    def kernel_spec(self):
        return KernelSpec(argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"])


def read(name):
    return nbformat.read(NOTEBOOKS / name, as_version=4)


def is_parameters(cell):
    return "parameters" in cell.metadata.get("tags", ())


def execute(name, folder, parameters, results, afterwards=""):
    """Returns all outputs, and the value of the expression `results` at the end."""
    sources = []
    for cell in read(name).cells:
        if cell.cell_type == "code":
            sources += [cell.source] * 2
        if is_parameters(cell):
            defaults = {}
            exec(cell.source, defaults)
            assert parameters.keys() <= defaults.keys()
            sources.append(f"globals().update({parameters!r})")
    sources += [afterwards, f"import json; print(json.dumps({results}))"]
    notebook = new_notebook(cells=[new_code_cell(source) for source in sources])
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY), "IPYTHONDIR": str(folder / ".ipython")}
    environment.pop("MPLBACKEND", None)
    environment["PYTHONWARNINGS"] = "ignore:IProgress not found"  # tqdm's, on import in a kernel without ipywidgets
    with tempfile.TemporaryDirectory() as sockets:  # `folder` may be too long for a socket's name
        kernel = ThisPython(transport="ipc", ip=f"{sockets}/kernel")
        client = NotebookClient(notebook, km=kernel, timeout=400, startup_timeout=200)
        client.execute(cwd=str(folder), env=environment, cleanup_kc=True)
    *outputs, last = (output for cell in notebook.cells for output in cell.outputs)
    return outputs, json.loads(last.text)


def printed(outputs, stream="stdout"):
    return "".join(output.text for output in outputs if output.get("name") == stream)


def shown(outputs, kind):
    return [output.data[kind] for output in outputs if kind in output.get("data", ())]


def test_notebooks_are_valid_and_store_no_output():
    names = sorted(path.name for path in NOTEBOOKS.glob("*.ipynb"))
    assert names == ["1_train.ipynb", "2_callbacks.ipynb", "3_fine_tune.ipynb", "4_robot_policy.ipynb"]  # all tested
    for notebook in map(read, names):
        nbformat.validate(notebook)
        assert sum(map(is_parameters, notebook.cells)) == 1
        assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


INTERRUPT_THEN_CONTINUE = """
import os, signal
redraw = LiveView.every_n_impl
LiveView.every_n_impl = lambda *_: os.kill(os.getpid(), signal.SIGINT)  # what the stop button sends
try:
    train(16)
except SystemExit as stop:
    stopped = [stop.code, load_metrics(run)[-1]["global_step"]]
LiveView.every_n_impl = lambda *_: None
train(16)
train(first_steps)  # going back to an earlier cell loses nothing
"""


def test_train(tmp_path):
    overrides = {**OVERRIDES, "preview.steps": 2}
    parameters = {"first_steps": 4, "total_steps": 8, "show_every": 4, "overrides": overrides}
    results = "[int(metrics.index.max()), list(clips_BCTHW.shape), stopped]"
    outputs, results = execute("1_train.ipynb", tmp_path, parameters, results, INTERRUPT_THEN_CONTINUE)
    assert results == [8, [3, 3, 3, 8, 8], [130, 12]]
    assert list(column(tmp_path / "runs/notebook", "train/loss")) == list(range(2, 17, 2))
    assert printed(outputs).count("Iteration 1: ") == 1  # it began once, and only continued after that
    assert len(set(shown(outputs, "image/png"))) >= 4 and len(set(shown(outputs, "image/gif"))) == 3
    assert not printed(outputs, "stderr")


def test_callbacks(tmp_path):
    results = "[plain_error, guarded_error, unstable.index.tolist()]"
    outputs, (plain, guarded, unstable) = execute("2_callbacks.ipynb", tmp_path, {"steps": 200}, results)
    assert math.isnan(plain) and guarded < 0.02
    assert unstable == [120]
    assert "unstable loss (nan) at iteration 101" in printed(outputs, "stderr")
    assert len(shown(outputs, "image/png")) == 2


def test_fine_tune(tmp_path):
    parameters = {"base_steps": 6, "lora_steps": 12, "overrides": OVERRIDES}
    results = "{name: (clip.int() - clips['with adapters']).abs().max().item() for name, clip in clips.items()}"
    outputs, distance = execute("3_fine_tune.ipynb", tmp_path, parameters, results)
    assert distance["merged export"] <= 1 < distance["base"]
    work = tmp_path / "runs/fine-tune"
    validation = column(work / "lora", "val/loss")
    assert validation[12] < validation[0]
    adapters = load_file(work / "adapters.safetensors")
    assert all(".lora_" in name for name in adapters)
    assert any(tensor.any() for name, tensor in adapters.items() if ".lora_B." in name)
    assert "32 usable (clips: 32" in printed(outputs) and "Data: 29 clips and 0 images" in printed(outputs)
    assert len(shown(outputs, "image/png")) == 4
    assert not printed(outputs, "stderr")


def test_robot_policy(tmp_path):
    results = "[results['episodes'], bool((exported['actions'] == prediction['actions']).all())]"
    outputs, results = execute("4_robot_policy.ipynb", tmp_path, {"episodes": 20, "steps": 4, "rollouts": 3}, results)
    assert results == [3, True] and len(shown(outputs, "image/png")) == len(shown(outputs, "image/gif")) == 2
    assert not printed(outputs, "stderr")
