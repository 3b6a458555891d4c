"""Folders as other trainers lay them out, and as people get them wrong."""

import json

import pytest

from lightning_cosmos.data.folders.advice import warnings_about
from lightning_cosmos.data.folders.index import scan
from lightning_cosmos.data.folders.names import CaptionChoice
from lightning_cosmos.errors import InputError
from tests.data.folders.test_index import fill

KITE, BOAT = "a kite, rising", "a boat"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 16\n"


def read(root, files, **choice):
    """The captions, and everything that is said about the folder. A list or dict is written as JSON."""
    files = {name: json.dumps(text) if isinstance(text, list | dict) else text for name, text in files.items()}
    fresh, cached = (scan(root, choice=CaptionChoice(**choice)) for _ in (fill(root, files), "again"))
    assert fresh == cached
    said = [f"{path}: {reason}" for path, reason in fresh.skipped] + warnings_about(fresh, None, None)
    return {entry.path: entry.caption for entry in fresh.usable}, "\n".join(said)


def table(header, kite, boat):
    return f'{header}\n{kite},"{KITE}"\n{boat},{BOAT}\n'


def rows(name, caption, folder="", **more):
    return [{name: f"{folder}z.mp4", caption: KITE, **more}, {name: f"{folder}a.mp4", caption: BOAT, **more}]


def lines(records):
    return "\n".join(map(json.dumps, records))


def each(pattern, content=lambda text: text):
    return {pattern.replace("NAME", "z"): content(KITE), pattern.replace("NAME", "a"): content(BOAT)}


LAYOUTS = {  # the folder of z.mp4 and a.mp4, and the other files
    "predict2.5": ("videos/", each("captions/NAME.json", lambda text: {"qwen": {"long": text}})),
    "transfer2.5": ("videos/", each("captions/NAME.json", lambda text: {"caption": text, "fps": 16})),
    "multiview": ("videos/front/", each("captions/front/NAME.json", lambda text: {"caption": text})),
    "captions folder": ("clips/", each("captions/NAME.txt")),
    "metas for clips": ("clips/", each("metas/NAME.txt")),
    "diffsynth": ("", {"metadata.csv": table("video,prompt", "z.mp4", "a.mp4")}),
    "diffsynth json": ("", {"metadata.json": rows("video", "prompt")}),
    "finetrainers": ("v/", {"videos.txt": "v/z.mp4\r\nv/a.mp4\r\n\r\n", "prompt.txt": f"{KITE}\n\n{BOAT}"}),
    "diffusion-pipe": ("", {"captions.json": {"z.mp4": [KITE], "a.mp4": [BOAT]}}),
    "kohya": ("10_sks toy/", each("10_sks toy/NAME.caption")),
    "kohya metadata": ("img/", {"meta_cap.json": {"z": {"caption": KITE}, "/old/img/a.mp4": {"caption": BOAT}}}),
    "musubi": ("v/", {"mine.jsonl": lines(rows("video_path", "caption", "C:\\sets\\toys\\v\\"))}),
    "videox-fun": ("train/", {"json_of_internal_datasets.json": rows("file_path", "text", "train/", type="video")}),
    "open-sora": ("clips/", {"meta/all.csv": table("path,text", "/mnt/x/out/z.mp4", "/mnt/x/out/a.mp4")}),
    "ltx": ("scenes/", {"dataset.json": rows("media_path", "caption", "scenes/")}),
    "hugging face": ("train/", {"train/metadata.jsonl": lines(rows("video_file_name", "text"))}),
    "img2dataset": ("0/", each("0/NAME.json", lambda text: {"caption": text, "url": "x.jpg"})),
    "wrapped": ("", {"train.json": {"version": 1, "data": rows("path", "cap")}}),
    "lines in .json": ("", {"metadata.json": lines(rows("file", "caption"))}),
    "array in .jsonl": ("", {"metadata.jsonl": rows("file", "caption")}),
    "tsv": ("", {"Train.TSV": f"Video\tDescription\nz.mp4\t{KITE}\na.mp4\t{BOAT}"}),
    "id before path": ("", {"a b.csv": table("video,path,text", "17,z.mp4", "18,a.mp4")}),
    "labels": ("", {"metadata.csv": "file_name,label\nz.mp4,3\n", **each("NAME.txt")}),
    "one level down": ("train/", {"metadata.csv": table("file_name,text", "z.mp4", "a.mp4")}),
    "own name": ("", {"metadata.csv": table("file_name,text", "data/z.mp4", "./data/a.mp4")}),
    "quoted": ("", {"metadata.csv": table("file_name,text", "'z.mp4'", "“a.mp4”")}),
    "no extension": ("videos/", {"metadata.csv": table("file_name,text", "z", "videos/a")}),
    "moved split": ("val/", {"val/metadata.csv": table("file_name,text", "/x/val/z.mp4", "s3://b/val/a.mp4")}),
    "bystanders": ("", {**each("NAME.txt"), "README.txt": "", "a.json": "{", "imu.csv": "t,x\n1,2,3", "x.json": [1]}),
    "same twice": ("", {**each("NAME.txt"), **each("NAME.caption"), "all.json": rows("path", "text")}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_read_without_a_word(tmp_path, name):
    folder, files = LAYOUTS[name]
    wanted = {f"{folder}z.mp4": KITE, f"{folder}a.mp4": BOAT}
    assert read(tmp_path / "data", dict.fromkeys(wanted) | files) == (wanted, "")


TWO = {"z.mp4": None, "a.mp4": None}
LENGTHS = {"qwen": {"short": "kite", "long": KITE}, "vila": {"long": BOAT}}


@pytest.mark.parametrize(
    ("files", "usual", "words", "choice", "chosen"),
    [
        ({"captions/z.json": LENGTHS}, KITE, "`qwen.long`, not from `vila.long`", {"caption_column": "short"}, "kite"),
        ({"captions/z.json": LENGTHS}, KITE, "--data.caption_column", {"caption_column": "vila.long"}, BOAT),
        ({"captions/z.json": {"v2": BOAT}}, None, "among `v2`", {"caption_column": "v2"}, BOAT),
        ({"z.txt": "x", "captions/z.json": LENGTHS}, "x", "z.json is not read", {"caption_column": "short"}, "kite"),
        ({"z.txt": KITE, "z.caption": BOAT}, KITE, "z.caption is not read", {"caption_file": "NAME.caption"}, BOAT),
        ({"labels/z_en.txt": KITE}, "", "labels/z_en.txt is not read", {"caption_file": "labels/NAME_en.txt"}, KITE),
        ({"metadata.csv": "path,text,Prompt\nz.mp4,x,y"}, "x", "not from `prompt`", {"caption_column": "Prompt"}, "y"),
        ({"all.csv": "path,label,long\nz.mp4,3,4.5"}, "", "`label`, `long`", {"caption_column": "label"}, "3"),
        ({"all.json": [{"path": "z.mp4", "label": 0}]}, "", "all.json is not read", {"caption_column": "label"}, "0"),
        ({"all.csv": "id,text\nz,x"}, "", "--data.file_column", {"file_column": "id"}, "x"),
        ({"splits.json": {"z.mp4": "x"}}, "", "splits.json is not read", {"caption_file": "splits.json"}, "x"),
        (
            {"old.csv": "path,text\nz.mp4,x", "new.csv": "path,text\nz.mp4,y"},
            None,
            "line 2 of old.csv gives it a second, different caption, after line 2 of new.csv; pick a table",
            {"caption_file": "new.csv"},
            "y",
        ),
        (
            {"metadata.csv": "file_name,text\nz.mp4,x", "b.csv": "path,text\nz.mp4,y", "z.caption": "w"},
            "x",
            "b.csv is not read: metadata.csv comes before",
            {"caption_file": "b.csv"},
            "y",
        ),
    ],
)
def test_an_ambiguity_is_named_and_an_option_settles_it(tmp_path, files, usual, words, choice, chosen):
    captions, said = read(tmp_path, {"z.mp4": None, **files})
    assert captions.get("z.mp4") == usual and words in said
    assert read(tmp_path, {}, **choice)[0] == {"z.mp4": chosen}


def test_a_table_outside_the_folder(tmp_path):
    for caption in (KITE, BOAT):
        fill(tmp_path, {"all.csv": f'path,text\n/old/z.mp4,"{caption}"'})
        assert read(tmp_path / "data", {"z.mp4": None}, caption_file=f"{tmp_path}/all.csv") == ({"z.mp4": caption}, "")


@pytest.mark.parametrize(
    ("files", "choice", "message"),
    [
        ({"metadata.csv": "video,llava\nz.mp4,x"}, {}, "metadata.csv: .* `video`, `llava`; .*--data.caption_column"),
        ({"metadata.csv": POINTER}, {}, "metadata.csv: a Git LFS pointer"),
        ({"train.json": POINTER}, {}, "train.json: a Git LFS pointer"),
        ({"metadata.csv": "path,text\nz.mp4,x,y", "a.txt": BOAT}, {}, "metadata.csv: line 2"),
        ({"train.jsonl": '{"path": "z.mp4", "text": "x",}'}, {}, "train.jsonl: line 1, column .*trailing comma"),
        ({"videos.txt": "z.mp4\na.mp4", "prompts.txt": "x\ny\nz"}, {}, "prompts.txt: it has 3 lines and videos.txt 2"),
        ({"videos.txt": POINTER, "prompts.txt": "x\ny\nz"}, {}, "its list videos.txt: a Git LFS pointer"),
        (each("NAME.txt"), {"caption_file": "gone.csv"}, "--data.caption_file gone.csv: the file is missing"),
        (each("NAME.txt"), {"caption_file": "x/NAME.txt"}, "x/NAME.txt gives no caption"),
        ({**each("NAME.txt"), "t.csv": "path,text\nz.mp4,x"}, {"caption_column": "txet"}, "no `txet` among `path`"),
    ],
)
def test_captions_that_are_needed_and_unusable_stop_the_scan(tmp_path, files, choice, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, TWO | files, **choice)


@pytest.mark.parametrize(
    "files",
    [
        {"z (1).txt": KITE},
        {"z.tags": KITE},
        {"z.json": {"llava": KITE}},
        {"metas/v0/z.json": {"windows": []}},
        {"captions/y.json": {"caption": KITE}},
        {"metadata.parquet": "PAR1"},
        {"prompts.txt": KITE},
        {"metadata.csv": "file_name,text\n"},
        {"captions.json": ""},
        {"videos.txt": "z.mp4"},
        {"other.csv": "path,text\ny.mp4,x"},
        {"dataset.json": {"labels": [["z.mp4", 1]]}},
        {"metadata.csv": 'path,text\nz.mp4,"x', **each("NAME.txt")},
    ],
    ids=lambda files: next(iter(files)),
)
def test_a_caption_file_that_nothing_read_is_named(tmp_path, files):
    captions, said = read(tmp_path, TWO | files)
    assert len(captions) == 2 and f"{next(iter(files))} is not read: " in said


@pytest.mark.parametrize(
    ("media", "names", "wanted", "words"),
    [
        (["x/z.mp4", "y/z.mp4"], ["z.mp4"], ["", ""], "could be x/z.mp4 or y/z.mp4"),
        (["z.mp4", "z.png"], ["z"], ["", ""], "could be z.mp4 or z.png"),
        (["dogs/1.mp4"], ["cats/1.mp4"], [""], "the only file of that name is dogs/1.mp4"),
        (["1.mp4", "cats/2.mp4"], ["cats/1.mp4"], ["", ""], "the only file of that name is 1.mp4"),
        (["cats/2.mp4", "dogs/1.mp4"], ["/old/cats/1.mp4"], ["", ""], "the only file of that name is dogs/1.mp4"),
        (["1.mp4"], ["/old/x/1.mp4", "/old/y/1.mp4"], [""], "another row could mean 1.mp4"),
        (["y/1.mp4"], ["/old/x/1.mp4", "/old/y/1.mp4"], ["1"], "line 2 of metadata.csv, but there is no such"),
        (["dogs/1.mp4", "dogs/2.mp4"], ["/d/cats/1.mp4", "/d/dogs/2.mp4"], ["", "1"], "of that name is dogs/1.mp4"),
        (["1.mp4", "2.mp4"], ["val/1.mp4", "2.mp4"], ["", "1"], "the only file of that name is 1.mp4"),
        (["1.mp4", "2.mp4"], ["/d/val/1.mp4", "/d/2.mp4"], ["", "1"], "the only file of that name is 1.mp4"),
        (["1.mp4", "2.mp4"], ["train/1.mp4", "val/1.mp4", "val/2.mp4"], ["", ""], "of that name is 2.mp4"),
        (["y/1.mp4"], ["1.mp4", "y/1.mp4"], ["1"], "line 2 of metadata.csv, but there is no such"),
    ],
)
def test_a_row_never_takes_another_rows_file(tmp_path, media, names, wanted, words):
    content = "file_name,text\n" + "".join(f"{name},{number}\n" for number, name in enumerate(names))
    captions, said = read(tmp_path, {**dict.fromkeys(media), "metadata.csv": content})
    assert list(captions.values()) == wanted and words in said


def test_an_exact_row_wins_over_one_that_only_ends_alike(tmp_path):
    tables = {"metadata.csv": "file_name,text\n1.mp4,gone", "new/metadata.csv": "file_name,text\n1.mp4,x"}
    assert read(tmp_path, {"new/1.mp4": None, **tables})[0] == {"new/1.mp4": "x"}


def test_a_row_means_the_picture_and_not_its_mask(tmp_path):
    files = {"img/z.png": None, "masks/z.png": None, "meta.json": {"z": {"caption": KITE}}}
    assert read(tmp_path, files)[0] == {"img/z.png": KITE}


def test_files_with_embeddings_need_no_table(tmp_path):
    captions, said = read(tmp_path, {"z.mp4": None, "t5_xxl/z.pickle": "1", "train.json": POINTER})
    assert captions == {"z.mp4": ""} and said.startswith("train.json is not read") and "No caption" not in said


def test_a_clips_folder_takes_its_rows_before_another_folders_metas(tmp_path):
    files = {"clips/z.mp4": None, "videos/z.mp4": None, "metas/z.txt": KITE, "metadata.csv": "path,text\nclips/z.mp4,x"}
    assert read(tmp_path, files) == ({"clips/z.mp4": "x", "videos/z.mp4": KITE}, "")


def test_a_split_keeps_to_its_own_folder(tmp_path):
    files = {"train/2.mp4": None, "test/1.mp4": None, "train/metadata.csv": "file_name,text\n1.mp4,x\n2.mp4,y"}
    assert read(tmp_path, files)[0] == {"test/1.mp4": "", "train/2.mp4": "y"}


def test_a_rarer_column_does_not_fill_in_for_a_usual_one(tmp_path):
    files = {**TWO, "metadata.csv": f"file_name,text,description\nz.mp4,,reshoot\na.mp4,{BOAT},fine"}
    assert read(tmp_path, files) == ({"z.mp4": "", "a.mp4": BOAT}, "")


def test_an_empty_line_in_a_list_is_an_empty_caption(tmp_path):
    files = {**TWO, "videos.txt": "z.mp4\na.mp4\n", "prompts.txt": f"\n{BOAT}\n"}
    assert read(tmp_path, files) == ({"z.mp4": "", "a.mp4": BOAT}, "")


def test_the_first_of_several_captions_is_used_and_that_is_said(tmp_path):
    captions, said = read(tmp_path, {"z.mp4": None, "captions.json": {"z.mp4": [KITE, BOAT]}})
    assert captions == {"z.mp4": KITE} and "captions.json: `caption` lists several" in said


@pytest.mark.parametrize(
    ("extra", "files"),
    [
        ("videos/z-masklabel.png", {}),
        ("videos/z_mask.png", {}),
        ("masks/z.png", {}),
        ("depth/z.mp4", {}),
        ("control_input_hdmap_bbox/z.mp4", {}),
        ("edges.mp4", {"metadata.csv": "video,control_video\nvideos/z.mp4,edges.mp4"}),
        ("c/1.png", {"a.jsonl": lines([{"video_path": "/x/z.mp4", "refs": ["/x/c/1.png"], "source": "/y/z.mp4"}])}),
        ("first.png", {"videos.txt": "videos/z.mp4", "images.txt": "first.png", "prompts.txt": KITE}),
    ],
)
def test_masks_and_control_inputs_are_no_samples_until_they_have_captions(tmp_path, extra, files):
    captions, said = read(tmp_path, {"videos/z.mp4": None, "videos/z.txt": KITE, extra: None, **files})
    assert captions == {"videos/z.mp4": KITE} and said.startswith(f"{extra}: a mask or control input")
    assert read(tmp_path, {f"{extra}.txt": BOAT})[0] == {"videos/z.mp4": KITE, extra: BOAT}


def test_pictures_of_masks_are_samples(tmp_path):
    files = dict.fromkeys(["gas_mask.png", "masks/venice.png", "a/1.png", "b/masks/1.png"])
    assert read(tmp_path, files)[0].keys() == files.keys()


def test_only_most_files_without_a_caption_is_a_warning(tmp_path):
    assert read(tmp_path, {**TWO, "z.txt": KITE})[1] == ""
    assert "No caption for 2 of 3 files (a.mp4, b.mp4)" in read(tmp_path, {"b.mp4": None})[1]


def test_a_huge_caption_in_a_table_costs_only_its_own_file(tmp_path):
    captions, said = read(tmp_path, {**TWO, "metadata.csv": f'path,text\nz.mp4,"{"x" * 140_000}"\na.mp4,{BOAT}'})
    assert captions == {"a.mp4": BOAT}
    assert "z.mp4: its caption on line 2 of metadata.csv: 140,000 characters is over the limit" in said


def test_a_doubtful_encoding_is_named_with_what_was_read(tmp_path):
    (tmp_path / "z.txt").write_bytes("кот".encode("cp1251"))
    (tmp_path / "t.csv").write_bytes("path,text\na.mp4,Да".encode("cp1251"))
    said = read(tmp_path, TWO)[1]
    assert "z.txt: not UTF-8, so it is read as cp1252 ('êîò'" in said and "Likewise t.csv" in said


def test_rows_from_several_old_folders_find_their_files(tmp_path):
    files = {"z.mp4": None, "a.mp4": None, "all.csv": table("path,text", "/old/x/z.mp4", "/old/y/a.mp4")}
    assert read(tmp_path, files) == ({"z.mp4": KITE, "a.mp4": BOAT}, "")


def test_a_folder_takes_the_rows_that_have_its_name(tmp_path):
    splits = {f"{split}.csv": f"path,text\n{split}/1.mp4,{split}" for split in ("test", "train", "val")}
    assert read(tmp_path / "train", {"1.mp4": None, **splits})[0] == {"1.mp4": "train"}
    files = {"1.mp4": None, "2.mp4": None, "all.csv": table("path,text", "/d/train/1.mp4", "/d/val/2.mp4")}
    assert read(tmp_path / "b/train", files)[0] == {"1.mp4": KITE, "2.mp4": ""}


def test_several_captions_do_not_cost_a_file_that_has_its_embedding(tmp_path):
    files = {"z.mp4": None, "t5_xxl/z.pickle": "1", "captions.csv": table("file,caption", "z.mp4", "z.mp4")}
    assert read(tmp_path, files)[0] == {"z.mp4": ""}


def test_a_table_about_something_else_makes_no_masks(tmp_path):
    files = {"z.mp4": None, "a.mp4": None, "alike.csv": "file,duplicate_of\nz.mp4,a.mp4"}
    assert read(tmp_path, files)[0] == {"z.mp4": "", "a.mp4": ""}


def test_a_table_named_eval_is_no_runs_output(tmp_path):
    files = {"z.mp4": None, "a.mp4": None, "eval.jsonl": lines(rows("video", "prompt"))}
    assert read(tmp_path, files) == ({"z.mp4": KITE, "a.mp4": BOAT}, "")
