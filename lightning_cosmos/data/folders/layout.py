"""The role of each file in a folder, from its name alone."""

from collections.abc import Iterable, Sequence

from lightning_cosmos.data.folders import names
from lightning_cosmos.data.folders.listing import Skipped
from lightning_cosmos.data.folders.matching import match_key
from lightning_cosmos.data.folders.names import base_name, extension, folder_of


class Layout:
    def __init__(self, paths: Iterable[str], caption_file: str | None = None) -> None:
        """`paths` are relative. `caption_file` may be a pattern, which then takes the place of the usual ones."""
        self.media: list[str] = []
        self.skipped: list[Skipped] = []
        self.others: list[str] = []
        for path in sorted(paths):
            if (kind := extension(path)) in names.MEDIA_EXTENSIONS:
                self.media.append(path)
            elif kind in names.UNSUPPORTED_MEDIA:
                self.skipped.append(Skipped(path, f".{kind} files are not supported; export it as mp4 or PNG"))
            else:
                self.others.append(path)
        self._files = {_with_lower_extension(match_key(path)): path for path in self.others}
        self._folders = {folder_of(path) for path in self._files}
        self._places: dict[tuple[str, str], list[str]] = {}
        patterns: Sequence[str] = (*names.MAIN_CAPTION_FILES, *names.OTHER_CAPTION_FILES)
        if caption_file:
            patterns = [caption_file] if names.NAME in caption_file else []
        kinds = set(map(extension, self.others))
        self._patterns = [pattern for pattern in patterns if extension(pattern) in kinds]
        self._embedding_kinds = [kind for kind in names.EMBEDDING_EXTENSIONS if kind in kinds]

    def caption_files(self, media: str) -> dict[str, str]:
        """The files that may hold its caption, in order of preference, each with the pattern that found it."""
        found: dict[str, str] = {}
        for pattern in self._patterns:
            home, _, ending = pattern.partition(names.NAME)
            if file := self._companion(media, folder_of(home), base_name(home), [_with_lower_extension(ending)]):
                found.setdefault(file, pattern)
        return found

    def embedding_file(self, media: str) -> str | None:
        endings = [f".{kind}" for kind in self._embedding_kinds]
        homes = names.EMBEDDING_FOLDERS if endings else ()
        return next(filter(None, (self._companion(media, home, "", endings) for home in homes)), None)

    def tables(self, claimed: Iterable[str]) -> dict[str, list[str]]:
        """The files that may be tables. A list of captions comes with the names of the lists of files beside it."""
        free, stems = set(self.others).difference(claimed), set(map(stem_of, self.media))
        lists = {path.lower(): base_name(path) for path in free if base_name(path).lower() in names.FILE_LISTS}
        tables: dict[str, list[str]] = {}
        for path in sorted(free):
            name, kind = base_name(path).lower(), extension(path)
            if name in names.CAPTION_LISTS:
                beside = [lists.get(folder_of(path).lower() + other) for other in names.FILE_LISTS]
                tables |= {path: list(filter(None, beside))} if any(beside) else {}
            elif kind in names.TABLE_EXTENSIONS and not (kind == "json" and stem_of(path) in stems):
                tables[path] = []  # a JSON file with a clip's name is about that clip alone
        return tables

    def _companion(self, media: str, home: str, start: str, endings: Sequence[str]) -> str | None:
        folder, _, name = match_key(media).rpartition("/")
        if (folder, home) not in self._places:
            self._places[folder, home] = [place for place in _companion_folders(folder, home) if place in self._folders]
        for place in self._places[folder, home]:
            for stem in (name.rpartition(".")[0], name):
                for ending in endings:
                    if found := self._files.get(place + start + stem + ending):
                        return found
        return None


def stem_of(path: str) -> str:
    return match_key(base_name(path)).rpartition(".")[0].lower()


def _with_lower_extension(path: str) -> str:
    stem, dot, ending = path.rpartition(".")
    return stem + dot + ending.lower()


def _companion_folders(folder: str, home: str) -> list[str]:
    """Where `home` may hold the companions of a folder's media, nearest first. No home means beside them."""
    parts = [f"{part}/" for part in folder.split("/") if part]
    if not home:
        return ["".join(parts)]
    places, rarer = [], []
    for depth in range(len(parts), -1, -1):
        above, below = "".join(parts[:depth]), parts[depth:]
        if below and below[0][:-1].lower() in names.MEDIA_FOLDERS:
            places.append(above + home + "".join(below[1:]))
        elif below and below[0][:-1].lower() in names.OTHER_MEDIA_FOLDERS:
            rarer.append(above + home + "".join(below[1:]))
        places.append(above + home + "".join(below))
    return places + rarer
