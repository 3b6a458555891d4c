"""The names that datasets give their files and columns. Another trainer's layout is a new entry here."""

import re
from typing import NamedTuple

VIDEO_EXTENSIONS = frozenset(
    {"mp4", "m4v", "mov", "mkv", "webm", "avi", "gif", "mpg", "mpeg", "ts", "mts", "m2ts", "flv", "wmv", "ogv"}
    | {"3gp", "mxf"}
)
IMAGE_EXTENSIONS = frozenset({"png", "jpg", "jpeg", "jfif", "webp", "bmp", "tif", "tiff", "avif"})
MEDIA_EXTENSIONS = VIDEO_EXTENSIONS | IMAGE_EXTENSIONS
# Files that a user may expect us to read, so they are reported and not passed over.
UNSUPPORTED_MEDIA = frozenset(
    {"heic", "heif", "jxl", "jp2", "exr", "psd", "svg", "tga", "ppm", "pgm", "dng", "cr2", "cr3", "nef", "arw", "raf"}
    | {"braw", "r3d", "h264", "h265", "hevc", "y4m", "vob", "m3u8"}
)
UNSUPPORTED_TABLES = frozenset({"parquet", "xlsx", "xls", "ods"})

# Every tuple from here on is in order of preference. NAME is a clip's or image's name, with or without its extension.
NAME = "NAME"
MEDIA_FOLDERS = ("videos", "images")  # in a companion's path, `metas` and the like take the place of these
OTHER_MEDIA_FOLDERS = ("clips", "video", "image")  # likewise, for OTHER_CAPTION_FILES
EMBEDDING_FOLDERS = ("embeddings/", "t5_xxl/")
EMBEDDING_EXTENSIONS = ("safetensors", "npy", "pickle", "pkl")

# A caption comes from the first main file, a main table, the other files, or any other table.
MAIN_CAPTION_FILES = ("NAME.txt", "metas/NAME.txt")
MAIN_TABLES = ("metadata.csv", "metadata.jsonl")
OTHER_CAPTION_FILES = (
    *("NAME.caption", "captions/NAME.txt", "captions/NAME.caption", "prompts/NAME.txt", "metas/NAME.txt"),
    *("captions/NAME.json", "metas/NAME.json", "NAME.json"),
)
CAPTION_EXTENSIONS = frozenset({"txt", "caption", "cap", "tags"})
TABLE_EXTENSIONS = frozenset({"csv", "tsv", "json", "jsonl"})
# Lists with one item a line. Those of one folder are the columns of a table.
CAPTION_LISTS = ("prompts.txt", "prompt.txt", "captions.txt", "caption.txt")
FILE_LISTS = ("videos.txt", "video.txt", "images.txt", "image.txt")

FILE_COLUMNS = (
    *("file_name", "filename", "video", "video_path", "file_path", "filepath", "media_path", "path", "file"),
    *("image", "image_path"),
)
MAIN_CAPTION_COLUMNS = ("text", "caption", "prompt")  # a table with one of these is not searched for the others
CAPTION_COLUMNS = (*MAIN_CAPTION_COLUMNS, "cap", "captions", "description")
CAPTION_LENGTHS = ("long", "medium", "short")  # only in a file of one caption: a table's `long` may be a longitude
CAPTION_WORD = re.compile(r"caption|prompt|\b(text|cap)\b", re.IGNORECASE)
NOT_CAPTIONS = re.compile(r"(readme|licen[cs]e|notice|copying|requirements|changelog|citation)\b", re.IGNORECASE)

# Masks and control clips: the end of a name, or a folder, that sets them apart from the file that they belong to.
EXTRA_INPUT_ENDING = re.compile(r"[-_.](masklabel|condlabel|mask|control|depth)\d*$", re.IGNORECASE)
EXTRA_INPUT_COLUMN = re.compile(r"mask|control|cond|depth|ref|input|edit|vace")  # in a table without captions
EXTRA_INPUT_FOLDER = re.compile(
    r"(?:^|/)(masks?|controls?|control_\w+|conditioning\w*|depth|seg|edge|vis|hdmap|lidar)/", re.IGNORECASE
)


class CaptionChoice(NamedTuple):
    """What the user has picked, in place of the names above."""

    caption_file: str | None = None
    caption_column: str | None = None
    file_column: str | None = None


def extension(path: str) -> str:
    stem, _, ending = path.rpartition(".")
    return ending.lower() if stem else ""


def base_name(path: str) -> str:
    return path.rpartition("/")[2]


def folder_of(path: str) -> str:
    """With its closing slash; the root is the empty string."""
    return path[: path.rfind("/") + 1]
