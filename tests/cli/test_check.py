import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from lightning_cosmos.cli.check import main
from lightning_cosmos.cli.main import main as cosmos
from lightning_cosmos.errors import InputError
from tests.media.clips import numbered, write_clip, write_image

CAPTION = "[bold]$x^$[/] \x1b[2J café\nnext"


@pytest.fixture
def folder(tmp_path):
    root = tmp_path / "data"
    write_clip(root / "turned.mp4", numbered(9), prepare=lambda stream: stream.set_display_rotation(90))
    write_image(root / "sub/red.png", np.full((20, 30, 3), (255, 0, 0), np.uint8))
    (root / "turned.txt").write_text(CAPTION, encoding="utf-8")
    (root / "bad\x1b[0m.mp4").write_bytes(b"")
    return root


def test_json(folder, capsys):
    assert main([str(folder), "--json", "--sheet", str(folder.parent / "sheet.jpg")]) == 0
    assert json.loads(capsys.readouterr().out) == {
        "usable": [
            {"path": "sub/red.png", "kind": "image", "frames": 1, "width": 30, "height": 20, "caption": ""},
            {"path": "turned.mp4", "kind": "video", "frames": 9, "width": 48, "height": 64, "caption": CAPTION},
        ],
        "skipped": [{"path": "bad\x1b[0m.mp4", "reason": "the file is empty; copy it again"}],
    }


def test_names_and_captions_stay_text(folder, capsys):
    assert main([str(folder)]) == 0
    output = capsys.readouterr().out
    assert r"[bold]$x^$[/] \x1b[2J café\nnext" in output
    assert r"bad\x1b[0m.mp4: the file is empty" in output
    assert "2 usable (clips: 1, images: 1, with a caption: 1, with an embedding: 0), 1 skipped" in output


def test_nothing_usable_exits_with_1(folder, capsys):
    (folder / "sub/red.png").unlink()
    assert main([str(folder), "--frames", "9"]) == 0
    assert main([str(folder), "--frames", "9", "--fps", "16"]) == 1
    assert "turned.mp4: too short: 6 frames at 16 fps" in capsys.readouterr().out


def test_an_unreadable_embedding_is_reported(folder, capsys):
    (folder / "t5_xxl").mkdir()
    (folder / "t5_xxl/turned.pickle").write_bytes(b"oops")
    main([str(folder)])
    assert "t5_xxl/turned.pickle: the embedding is damaged" in capsys.readouterr().err


def test_the_sheet_shows_the_files(folder, tmp_path):
    main([str(folder), "--sheet", str(tmp_path / "sheet.png")])
    assert Image.open(tmp_path / "sheet.png").getpixel((50, 50)) == (255, 0, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--frames", "0"], "at least 1"),
        (["--fps", "nan"], "positive"),
        (["--height", "64"], "both --height and --width"),
        (["--data.batch_size", "2"], "no option"),
        (["--sheet", "sheet.pdf"], ".png or .jpg"),
        (["--sheet", "turned.txt/sheet.png"], "cannot write"),
    ],
)
def test_mistakes(folder, monkeypatch, arguments, message):
    monkeypatch.chdir(folder)
    with pytest.raises(InputError, match=message):
        main([".", *arguments])


def test_it_needs_no_torch(folder):
    script = "import sys, lightning_cosmos.cli.check as c; sys.exit(c.main(sys.argv[1:]) or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script, str(folder)], capture_output=True).returncode == 0


def test_many_skipped_rows_are_cut_short_and_hide_no_other_reason(folder, capsys):
    rows = "".join(f"a{number}.mp4,x\n" for number in range(2000))
    (folder / "metadata.csv").write_text(f"file_name,text\n{rows}")
    main([str(folder)])
    output = capsys.readouterr().out
    assert len(output.splitlines()) < 60 and "1,950 more like these" in output and "the file is empty" in output
    main([str(folder), "--json"])
    assert len(json.loads(capsys.readouterr().out)["skipped"]) == 2001


def test_unread_caption_files_and_the_option_that_reads_them(folder, capsys):
    (folder / "sub/red.tags").write_text("red")
    main([str(folder), "--json"])
    printed = capsys.readouterr()
    assert [file["path"] for file in json.loads(printed.out)["unread"]] == ["sub/red.tags"]
    assert "Warning: sub/red.tags is not read" in printed.err
    main([str(folder), "--data.caption_file", "NAME.tags"])
    assert "Captions found: 1 from NAME.tags" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], "different frame rates (1 at 10 fps, 1 at 30 fps), so a frame of a.mp4 lasts 3 times as long"),
        (["--fps=16"], "1 of 2 clips are slower than --data.fps 16, so their frames repeat: a.mp4 has 10 fps"),
        (["--fps=10", "--height=64", "--width=32"], "from 2 of 2 files: a.mp4 is 64x48 and loses 62%"),
        (["--fps=10", "--height=36", "--width=64"], ""),
    ],
)
def test_rates_and_crops(tmp_path, capsys, options, words):
    for name, fps in (("a", 10), ("b", 30)):
        write_clip(tmp_path / f"{name}.mp4", numbered(9), fps=fps)
        (tmp_path / f"{name}.txt").write_text(name)
    main([str(tmp_path), *options])
    warnings = capsys.readouterr().err.splitlines()
    assert [words in line for line in warnings] == [True] * bool(words)


def test_with_a_config_it_says_what_fit_says(folder, tmp_path, capsys):
    write_clip(folder / "short.mp4", numbered(3))
    write_clip(folder / "slow.mp4", numbered(9), fps=5)
    (folder / "stray.txt").write_text("nobody's")
    options = ["--config", "quickstart", "--data.batch_size", "1", "--data.width=48", "--preview", "null"]
    assert main([*options, str(folder), "--json"]) == 0
    checked = capsys.readouterr()
    report = json.loads(checked.out)
    assert [file["path"] for file in report["usable"]] == ["slow.mp4", "sub/red.png", "turned.mp4"]
    run = [f"--data.root={folder}", f"--trainer.default_root_dir={tmp_path}/run", "--trainer.max_steps=1"]
    assert cosmos(["fit", *options, *run, "--validation=null"]) == 0
    fitted = capsys.readouterr()
    assert "2 clips and 1 image to train on" in fitted.out
    assert len(checked.err.splitlines()) == 4 and set(checked.err.splitlines()) < set(fitted.err.splitlines())
    assert f"short.mp4: {report['skipped'][1]['reason']}" in fitted.err
    with pytest.raises(InputError, match="18"):
        main([str(folder), *options, "--height", "18"])


def test_a_config_is_checked_without_its_weights(folder, tmp_path, capsys):
    assert main([str(folder), "--config=predict2_2b_lora", f"--model.pretrained={tmp_path}/not-downloaded"]) == 0
    assert "turned.mp4: too short" in capsys.readouterr().out
