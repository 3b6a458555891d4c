import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from lightning_cosmos.cli.check import main
from lightning_cosmos.data.episodes.formats import open_dataset
from lightning_cosmos.data.episodes.records import Columns
from lightning_cosmos.errors import InputError
from tests.data.episodes.builders import TASKS, edit_info, edit_table, write_lerobot, write_libero, write_rollout
from tests.data.episodes.numbered import CAMERAS


def test_json(tmp_path, capsys):
    root = write_lerobot(tmp_path, first=4)
    (root / "data/chunk-000/episode_000006.parquet").unlink()
    assert main([str(root), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [(it["index"], it["frames"], it["task"]) for it in report["episodes"]] == [
        (4, 6, TASKS[0]),
        (5, 5, TASKS[1]),
    ]
    assert (report["cameras"], report["action_width"], report["fps"]) == (list(CAMERAS), 2, 10)
    assert [skipped["path"] for skipped in report["skipped"]] == ["episode_000006"]
    choice = [f"--data.cameras={CAMERAS[1]}", "--data.state=[]", "--data.actions", '["action", observation.state]']
    assert main([str(root), "--json", *choice]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["cameras"], report["action_width"], report["state_width"]) == ([CAMERAS[1]], 5, 0)
    with pytest.raises(InputError, match="--data.fps is for clips"):
        main([str(root), "--fps", "5"])


def test_tasks_stay_text_in_the_report_and_the_sheet(tmp_path, capsys):
    write_rollout(write_libero(tmp_path / "robot"), 3, success=False, task="$x^$ \x1b[2J 開")
    assert main([str(tmp_path / "robot"), "--sheet", str(tmp_path / "sheet.png")]) == 0
    assert "$x^$ \\x1b[2J 開  [rollout, failure]" in capsys.readouterr().out
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"))
    for row in np.array_split(sheet, 4):
        assert (row == (255, 200, 40)).all(2).any()  # the pictures' colour


def test_constant_dimensions_no_actions_and_no_episodes(tmp_path, capsys):
    root = write_lerobot(tmp_path / "robot", [3])
    edit_table(table := root / "data/chunk-000/episode_000000.parquet", {"action": [[0, 7], [1, 7], [2, 7]]})
    assert main([str(root)]) == 0
    assert "action (2); constant dimensions: 1\n" in capsys.readouterr().out
    edit_info(root, lambda info: info["features"].pop("action"))
    assert main([str(root), "--sheet", str(tmp_path / "sheet.jpg")]) == 0
    output = capsys.readouterr()
    assert "episode_000000" in output.out and CAMERAS[0] in output.out and "--data.actions" in output.err
    table.unlink()
    assert main([str(root)]) == 1


def test_it_needs_no_torch_and_names_a_missing_extra(tmp_path):
    program = "import sys; sys.modules.update(dict.fromkeys(sys.argv.pop().split()))\n"
    program += "from lightning_cosmos.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "check", str(write_lerobot(tmp_path, [2]))]
    result = subprocess.run([*command, "torch h5py pyarrow"], capture_output=True, text=True)
    assert result.returncode and 'pip install ".[robots]"' in result.stderr and "Traceback" not in result.stderr
    assert subprocess.run([*command, "torch h5py"], capture_output=True).returncode == 0


@pytest.mark.parametrize("option", ["cameras", "actions"])
@pytest.mark.parametrize("write", [write_lerobot, write_libero])
def test_an_empty_choice_is_an_obstacle(tmp_path, capsys, write, option):
    main([str(write(tmp_path, [2])), f"--data.{option}", "[]"])
    assert f"--data.{option} is empty" in capsys.readouterr().err
    with pytest.raises(InputError, match=f"--data.{option} is empty"):
        open_dataset(tmp_path, Columns(**{option: []}))
