"""Which files in a folder are media, and which captions and embeddings belong to them."""

import posixpath
import unicodedata
from collections.abc import Iterable

from lightning_cosmos import storage
from lightning_cosmos.data.folders.captions import METADATA_NAMES, check_length, read_metadata
from lightning_cosmos.data.folders.listing import Skipped
from lightning_cosmos.storage.reading import UnreadableFile

VIDEO_EXTENSIONS = frozenset(
    {"mp4", "m4v", "mov", "mkv", "webm", "avi", "gif", "mpg", "mpeg", "ts", "mts", "m2ts", "flv", "wmv", "ogv"}
    | {"3gp", "mxf"}
)
IMAGE_EXTENSIONS = frozenset({"png", "jpg", "jpeg", "jfif", "webp", "bmp", "tif", "tiff", "avif"})
# Pictures that a user may expect us to read, so they are reported and not passed over.
_UNSUPPORTED_EXTENSIONS = frozenset(
    {"heic", "heif", "jxl", "jp2", "exr", "psd", "svg", "tga", "ppm", "pgm", "dng", "cr2", "cr3", "nef", "arw", "raf"}
    | {"braw", "r3d", "h264", "h265", "hevc", "y4m", "vob", "m3u8"}
)
_EMBEDDING_EXTENSIONS = ("safetensors", "npy", "pickle", "pkl")  # in order of preference
_MEDIA_FOLDERS = ("videos", "images")


def _match_key(path: str) -> str:
    """macOS stores accents decomposed, and editors write them composed."""
    return unicodedata.normalize("NFC", path).replace("\xa0", " ")


class Layout:
    """Sorts a listing of relative paths by role. Only metadata files are read."""

    def __init__(self, root: str, paths: Iterable[str]) -> None:
        self.media: list[str] = []
        self.skipped: list[Skipped] = []
        self._root = root
        self._texts: dict[str, str] = {}
        self._embeddings: dict[str, str] = {}
        self._text_folders: dict[str, list[str]] = {}
        self._embedding_folders: dict[str, list[str]] = {}
        self._listed: dict[str, tuple[str, str]] = {}  # media path: caption, metadata file
        self._conflicts: dict[str, str] = {}
        self._folded_media: dict[str, list[str]] = {}
        metadata = []
        embeddings = []
        for path in sorted(paths):
            stem, _, extension = path.rpartition(".")
            extension = extension.lower() if stem else ""
            if extension == "txt":
                self._texts[_match_key(stem)] = path
            elif extension in VIDEO_EXTENSIONS or extension in IMAGE_EXTENSIONS:
                self.media.append(path)
            elif extension in _EMBEDDING_EXTENSIONS:
                embeddings.append((_EMBEDDING_EXTENSIONS.index(extension), _match_key(stem), path))
            elif extension in _UNSUPPORTED_EXTENSIONS:
                self.skipped.append(Skipped(path, f".{extension} files are not supported; export it as mp4 or PNG"))
            elif posixpath.basename(path).lower() in METADATA_NAMES:
                metadata.append(path)
        for _, stem, path in sorted(embeddings):
            self._embeddings.setdefault(stem, path)
        for path in metadata:
            self._add_metadata(path)

    def caption_file(self, media: str) -> str | None:
        return _companion(media, self._texts, ("", "metas/"), self._text_folders)

    def embedding_file(self, media: str) -> str | None:
        return _companion(media, self._embeddings, ("embeddings/", "t5_xxl/"), self._embedding_folders)

    def listed_caption(self, media: str) -> str:
        if media not in self._listed:
            return ""
        if media in self._conflicts:
            raise UnreadableFile(self._conflicts[media])
        caption, metadata = self._listed[media]
        try:
            return check_length(caption)
        except UnreadableFile as error:
            raise UnreadableFile(f"its caption in {metadata}: {error}") from None

    def _add_metadata(self, metadata: str) -> None:
        if not self._folded_media:
            for path in self.media:
                self._folded_media.setdefault(_match_key(path).lower(), []).append(path)
        folder = metadata[: metadata.rfind("/") + 1]
        for line, file_name, caption in read_metadata(storage.join(self._root, metadata)):
            media = self._find_media(folder, file_name)
            if media is None:
                reason = f"named on line {line} of {metadata}, but there is no such clip or image; correct the name"
                self.skipped.append(Skipped(folder + file_name, reason))
            elif caption and self._listed.setdefault(media, (caption, metadata))[0] != caption:
                self._conflicts[media] = f"line {line} of {metadata} gives it a second, different caption; keep one"

    def _find_media(self, folder: str, file_name: str) -> str | None:
        name = file_name.replace("\\", "/")
        candidates = [folder + inside + name for inside in ("", "videos/", "images/")]
        for candidate in (*candidates, name.removeprefix(f"{self._root}/")):
            if "./" in candidate or "//" in candidate:
                candidate = posixpath.normpath(candidate)
            key = _match_key(candidate)
            matches = self._folded_media.get(key.lower(), [])  # Windows and macOS ignore case
            if len(matches) > 1:
                matches = [path for path in matches if _match_key(path) == key]
            if matches:
                return matches[0]
        return None


def _companion(media: str, files: dict[str, str], homes: tuple[str, ...], known: dict[str, list[str]]) -> str | None:
    if not files:
        return None
    folder, _, name = _match_key(media).rpartition("/")
    if folder not in known:
        known[folder] = [place for home in homes for place in _companion_folders(folder, home)]
    stem = name.rpartition(".")[0]
    for place in known[folder]:
        if found := files.get(place + stem) or files.get(place + name):
            return found
    return None


def _companion_folders(folder: str, home: str) -> list[str]:
    """Where `home` may hold the companions of a folder's media, nearest first. No home means beside them."""
    parts = [f"{part}/" for part in folder.split("/") if part]
    if not home:
        return ["".join(parts)]
    places = []
    for depth in range(len(parts), -1, -1):
        above, below = "".join(parts[:depth]), parts[depth:]
        if below and below[0][:-1].lower() in _MEDIA_FOLDERS:
            places.append(above + home + "".join(below[1:]))
        places.append(above + home + "".join(below))
    return places
