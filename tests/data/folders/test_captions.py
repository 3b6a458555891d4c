import contextlib
import csv
import io
import json
from unicodedata import normalize

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_cosmos.data.folders.captions import MAX_CAPTION_CHARACTERS, read_caption, read_metadata
from lightning_cosmos.errors import InputError, printable
from lightning_cosmos.storage.reading import UnreadableFile, decode_text

CAPTION = "A café’s “robot”, 5 €; it waves"
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]
characters = st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\n\xa0\ufeff")
caption_lines = st.text(characters | st.sampled_from(',;"\t')).map(lambda line: normalize("NFC", line).strip())
captions = st.lists(caption_lines, max_size=3).map(lambda lines: "\n".join(lines).strip())


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("metadata")

    def read(name, content):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [(row.file_name, row.caption) for row in read_metadata(folder / name)]

    return read


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_gives_the_same_caption(tmp_path, read, encoding):
    (tmp_path / "a.txt").write_bytes(f"{CAPTION}\r\nTwice.\r\n".encode(encoding))
    assert read_caption(tmp_path / "a.txt") == f"{CAPTION}\nTwice."
    assert read("metadata.csv", f'file_name,text\r\né.mp4,"{CAPTION}"\r\n'.encode(encoding)) == [("é.mp4", CAPTION)]


def test_invisible_differences_are_removed(tmp_path):
    (tmp_path / "a.txt").write_bytes("A\xa0cafe\u0301 \rTwice".encode())
    assert read_caption(tmp_path / "a.txt") == "A café\nTwice"


@given(captions, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_text_survives_encoding(text, encoding):
    assert decode_text(text.encode(encoding)) == text


@given(st.text(st.characters()))
def test_printable_leaves_no_control_characters(text):
    assert printable(f"é\x1b{text}").startswith("é\\x1b")
    assert printable(text).isprintable()


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"x" * (MAX_CAPTION_CHARACTERS + 1), "20,001 characters is over the limit"),
        (b"x" * 1_000_000, "1,000,000 bytes is over the limit"),
        (b"a dog runs\0.", "save it as UTF-8"),
        (b"{\\rtf1\\ansi a dog}", "plain text"),
    ],
    ids=["long", "huge", "binary", "rich"],
)
def test_unusable_captions(tmp_path, content, reason):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(UnreadableFile, match=reason):
        read_caption(tmp_path / "a.txt")


@pytest.mark.parametrize(
    "content",
    [
        'file_name,text\na.mp4,"a dog, running"\nb.mp4,\n',
        "File Name;Caption;;\r\na.mp4;a dog, running;;\r\n;;;\r\nb.mp4\r\n",
        "sep=;\nfile_name;prompt\na.mp4;a dog, running\nb.mp4;",
        'My clips,,\n,,\n,"text","file_name"\n0,"a dog, running",a.mp4\n1,,b.mp4\n',
        'file_name, text\ra.mp4 , "a dog, running"\rb.mp4,\r',
        "file_name\ttext\tcaption\na.mp4\t\ta dog, running\nb.mp4\t\t\n",
    ],
)
def test_csv_as_spreadsheets_save_it(read, content):
    assert read("metadata.csv", content) == [("a.mp4", "a dog, running"), ("b.mp4", "")]


@given(st.lists(captions, max_size=4), st.sampled_from(",;\t"), st.booleans())
def test_any_captions_survive_csv_and_jsonl(read, texts, delimiter, escaped):
    rows = [(f"{number}.mp4", text) for number, text in enumerate(texts)]
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows([("file_name", "text"), *rows])
    assert read("metadata.csv", table.getvalue()) == rows
    lines = [json.dumps({"file_name": name, "prompt": text}, ensure_ascii=escaped) for name, text in rows]
    assert read("metadata.jsonl", "\r\n\r\n".join(lines)) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metadata.csv", "video,label\na.mp4,dog\n", "no header row with file_name"),
        ("metadata.csv", "file_name,text\na.mp4,a dog, running\n", "line 2 has more cells"),
        ("metadata.csv", 'file_name,text\na.mp4,"two\nlines"\nb.mp4,"open\nc.mp4,cat\n', "line 4 is not valid CSV"),
        ("metadata.csv", "file_name,text\n,a dog\n", "line 2 has no file_name"),
        ("metadata.jsonl", '{"file_name": "a.mp4", "text": "dog"}\n{"file_name"\n', "line 2 is not a JSON object"),
        ("metadata.jsonl", "[" * 100_000, "line 1 is not a JSON object"),
        ("metadata.jsonl", '{"file_name": "a.mp4", "text": ["dog"]}', "line 1 .* not a string"),
        ("metadata.jsonl", '{"file_name": "a.mp4", "label": "dog"}', "no line has a caption"),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes_name_the_file_and_the_line(read, name, content, message):
    with pytest.raises(InputError, match=f"{name}: {message}"):
        read(name, content)


@given(
    st.sampled_from([("metadata.csv", b"file_name,text\n"), ("metadata.jsonl", b'{"file_name":"a","text":')]),
    st.lists(st.binary(max_size=3) | st.sampled_from([b'"', b",", b"\n", b"}", b"a", b'"\\ud83d"}'])).map(b"".join),
)
def test_any_bytes_give_rows_or_an_input_error(read, start, rest):
    with contextlib.suppress(InputError):
        for file_name, caption in read(start[0], start[1] + rest):
            assert file_name
            assert caption.encode().decode() == caption.strip()


@pytest.mark.parametrize(
    "content",
    [
        "一只红色的风筝在天空中升起".encode("gbk"),
        "赤い凧が空に上がる".encode("cp932"),
        "Красный змей поднимается в небо".encode("cp1251"),
        "a red kite".encode("utf-16-le"),
    ],
    ids=["gbk", "cp932", "cp1251", "unmarked utf-16"],
)
def test_other_encodings_are_refused(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(UnreadableFile, match="save it as UTF-8"):
        read_caption(tmp_path / "a.txt")


def test_short_texts_that_could_pass_for_another_encoding():
    assert [decode_text(text.encode()) for text in ("×a ", "°kite ", "20 °C")] == ["×a ", "°kite ", "20 °C"]
    assert decode_text("l'été à Noël".encode("cp1252")) == "l'été à Noël"
