import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from lightning_cosmos.cli.check import main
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
