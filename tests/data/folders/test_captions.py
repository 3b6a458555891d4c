import contextlib
import csv
import io
import json
from unicodedata import normalize

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_cosmos.data.folders.captions import MAX_CAPTION_CHARACTERS, read_caption
from lightning_cosmos.data.folders.names import CaptionChoice
from lightning_cosmos.data.folders.tables import read_table
from lightning_cosmos.errors import InputError, printable, require
from lightning_cosmos.storage.reading import UnreadableFile, decode_text

CAPTION = "A café’s “robot”, 5 €; it waves"
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
characters = st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\n\xa0\ufeff")
caption_lines = st.text(characters | st.sampled_from(',;"\t')).map(lambda line: normalize("NFC", line).strip())
captions = st.lists(caption_lines, max_size=3).map(lambda lines: "\n".join(lines).strip())


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("metadata")

    def read(name, content):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        table = read_table(str(folder / name), name, CaptionChoice())
        require(not table.problem, f"{name}: {table.problem}")
        return [(row.file_name, row.caption) for row in table.rows]

    return read


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_gives_the_same_caption(tmp_path, read, encoding):
    (tmp_path / "a.txt").write_bytes(f"{CAPTION}\r\nTwice.\r\n".encode(encoding))
    assert read_caption(tmp_path / "a.txt", print) == f"{CAPTION}\nTwice."
    assert read("metadata.csv", f'file_name,text\r\né.mp4,"{CAPTION}"\r\n'.encode(encoding)) == [("é.mp4", CAPTION)]


def test_invisible_differences_are_removed(tmp_path):
    (tmp_path / "a.txt").write_bytes("A\xa0cafe\u0301 \rTwice".encode())
    assert read_caption(tmp_path / "a.txt", print) == "A café\nTwice"


@given(captions, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_text_survives_encoding(text, encoding):
    assert decode_text(text.encode(encoding), pytest.fail) == text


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
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 16\n", "git lfs pull"),
        ("a café\nit".encode() + b"\x92s open", "line 2 has a byte from another encoding"),
        ("a café".encode("utf-8-sig") + b" \xe9\xe9 \xe9\xe9", "save it as UTF-8"),
        ("a café".encode("utf-16")[:-1], "save it as UTF-8"),
    ],
    ids=["long", "huge", "binary", "rich", "pointer", "mixed", "marked", "cut"],
)
def test_unusable_captions(tmp_path, content, reason):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(UnreadableFile, match=reason):
        read_caption(tmp_path / "a.txt", print)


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
        ("metadata.csv", "video,label\na.mp4,dog\n", "no known name for a caption among `video`, `label`"),
        ("metadata.csv", "a.mp4,a dog\nb.mp4,a cat\n", "no header row"),
        ("metadata.csv", "left,right,text\na.mp4,b.mp4,dog\n", "no single column .* `left`, .*--data.file_column"),
        ("metadata.csv", "file_name,text\na.mp4,a dog, running\n", "line 2 has more cells"),
        ("metadata.csv", 'file_name,text\na.mp4,"two\nlines"\nb.mp4,"open\nc.mp4,cat\n', "line 4 is not valid CSV"),
        ("metadata.csv", "file_name,text\n,a dog\n", "line 2 has no file_name"),
        ("metadata.jsonl", '{"path": "a.mp4", "text": "dog"}\n{"path"\n', "line 2, column 8 .*Expecting ':'"),
        ("metadata.jsonl", '\n  {"path": "a.mp4", "text": "dog",}', r"line 2, column 3[45] .*\(a trailing comma"),
        ("metadata.jsonl", '{"path": "a.mp4", "text": "dog"},\n', r"line 1, column 33 .*\(a trailing comma"),
        ("metadata.jsonl", "{'path': 'a.mp4'}", "line 1, column 2 .*double quotes"),
        ("metadata.jsonl", '{"path": "a.mp4", "text": "dog"}\n"b.mp4"', "line 2 is not a JSON object"),
        ("metadata.json", '[\n{"path": "a.mp4", "text": "dog"},\n]', r"line [23], column .*\(a trailing comma"),
        ("metadata.jsonl", "[" * 100_000, "the JSON from line 1 is too deep"),
        ("metadata.jsonl", '{"file_name": "a.mp4", "text": 7}', "line 1 .* not a string"),
        (
            "metadata.jsonl",
            '{"file_name": "a.mp4", "label": "dog"}',
            "no known .*`label`; .*--data.caption_column",
        ),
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
    ],
    ids=["gbk", "cp932", "cp1251"],
)
def test_other_encodings_are_refused(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(UnreadableFile, match="save it as UTF-8"):
        read_caption(tmp_path / "a.txt", print)


@pytest.mark.parametrize("text", ["×a ", "°kite ", "20 °C", "5 €", "™", "“A” — “B”", "l'été à Noël", "«\xa0été\xa0»"])
def test_short_texts_that_could_pass_for_another_encoding(text):
    notes = []
    assert decode_text(text.encode(), pytest.fail) == decode_text(text.encode("cp1252"), notes.append) == text
    assert len(notes) == 1 and "read as cp1252" in notes[0]


@pytest.mark.parametrize("encoding", ["cp1251", "koi8-r", "gbk", "big5", "cp932", "euc-kr", "cp1250", "mac-roman"])
def test_no_legacy_text_is_garbled_without_a_word(encoding):
    texts = ["кот", "Да", "a red кот", "风筝", "風箏", "カタカナ", "고양이", "żółw", "café"]
    encoded = [data for text in texts if b"?" not in (data := text.encode(encoding, "replace"))]
    assert encoded
    for data in encoded:
        said = []
        try:
            decode_text(data, said.append)
        except UnreadableFile as error:
            said.append(str(error))
        assert "as UTF-8" in said[0]


def test_a_structured_caption_is_taken_whole_unless_it_names_a_caption(tmp_path, read):
    structured = {"subjects": [{"description": "a café"}], "lighting": {"description": "dim"}, "fps": 24}
    whole, file = json.dumps(structured, ensure_ascii=False), tmp_path / "a.json"
    for content, column, expected in [
        (structured, None, whole),
        ([structured], None, whole),
        ({"id": 7, "caption": structured}, None, whole),
        ({"caption": "short", "mine": structured}, "mine", whole),
        ({"temporal_caption": "It rains."}, None, '{"temporal_caption": "It rains."}'),
        ({"aesthetics": 5.2, "fps": 30, "qwen": {"long": "A robot walks."}}, None, "A robot walks."),
        (structured, "lighting.description", "dim"),
    ]:
        file.write_text(json.dumps(content, indent=2))
        assert read_caption(file, print, column) == expected
    assert read("metadata.jsonl", json.dumps({"file_name": "a.mp4", "text": structured})) == [("a.mp4", whole)]
    for named in ({"caption": "short"}, {"qwen": {"long": "short"}}):
        file.write_text(json.dumps(structured | named))
        assert read_caption(file, (said := []).append) == "short" and "not from Cosmos 3's keys" in said[0]
    for no_caption in ({"actions": [[0.1]], "duration": 3}, {"aesthetics": 5.2}, {"aesthetics": {"score": "5.2"}}):
        file.write_text(json.dumps(no_caption | {"fps": 10}))
        with pytest.raises(UnreadableFile, match="--data.caption_column"):
            read_caption(file, print)
