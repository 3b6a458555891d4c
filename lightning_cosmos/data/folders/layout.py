"""The role of each file in a folder, from its name alone."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from lightning_cosmos.data.folders import names
from lightning_cosmos.data.folders.listing import Skipped
from lightning_cosmos.data.folders.matching import match_key
from lightning_cosmos.data.folders.names import base_name, extension, folder_of

Origin = tuple[str, bool]  # the pattern that found a caption file, and whether the file comes before the tables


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
        self._embedding_places: dict[str, list[str]] = {}
        patterns = [(pattern, True) for pattern in names.MAIN_CAPTION_FILES]
        patterns += [(pattern, False) for pattern in names.OTHER_CAPTION_FILES]
        if caption_file:
            patterns = [(caption_file, False)] if names.NAME in caption_file else []
        kinds = set(map(extension, self.others))
        self._patterns = [pattern for pattern in patterns if extension(pattern[0]) in kinds]
        self._searches: dict[str, list[tuple[str, str, Origin]]] = {}
        self._embedding_kinds = [kind for kind in names.EMBEDDING_EXTENSIONS if kind in kinds]

    def caption_files(self, media: str) -> dict[str, Origin]:
        """The files that may hold its caption, in order of preference."""
        folder, _, name = match_key(media).rpartition("/")
        if folder not in self._searches:
            self._searches[folder] = list(self._search_from(folder))
        found: dict[str, Origin] = {}
        for start, ending, origin in self._searches[folder]:
            for stem in (name.rpartition(".")[0], name):
                if file := self._files.get(start + stem + ending):
                    found.setdefault(
                        file, (origin[0], False) if found else origin
                    )  # only the first can be the main one
        return found

    def _search_from(self, folder: str) -> Iterator[tuple[str, str, Origin]]:
        """What comes before and after NAME in each path that could exist."""
        for pattern, is_main in self._patterns:
            home, _, ending = pattern.partition(names.NAME)
            replaced = names.MEDIA_FOLDERS + (() if is_main else names.OTHER_MEDIA_FOLDERS)
            for place in _companion_folders(folder, folder_of(home), replaced):
                if place in self._folders:
                    yield place + base_name(home), _with_lower_extension(ending), (pattern, is_main)

    def embedding_file(self, media: str) -> str | None:
        if not self._embedding_kinds:
            return None
        folder, _, name = match_key(media).rpartition("/")
        if folder not in self._embedding_places:
            homes = (_companion_folders(folder, home, names.MEDIA_FOLDERS) for home in names.EMBEDDING_FOLDERS)
            self._embedding_places[folder] = [place for places in homes for place in places if place in self._folders]
        paths = product(self._embedding_places[folder], (name.rpartition(".")[0], name), ".", self._embedding_kinds)
        return next(filter(None, (self._files.get("".join(path)) for path in paths)), None)

    def tables(self, claimed: Iterable[str]) -> dict[str, list[str]]:
        """The files that may be tables. A list of captions comes with the names of the lists of files beside it."""
        free = set(self.others).difference(claimed)
        stems = set(map(stem_of, self.media)) if free else set()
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


def stem_of(path: str) -> str:
    return match_key(base_name(path)).rpartition(".")[0].lower()


def _with_lower_extension(path: str) -> str:
    stem, dot, ending = path.rpartition(".")
    return stem + dot + ending.lower()


def _companion_folders(folder: str, home: str, replaced: Sequence[str]) -> list[str]:
    """Where `home` may hold the companions of a folder's media, nearest first. No home means beside them."""
    parts = [f"{part}/" for part in folder.split("/") if part]
    if not home:
        return ["".join(parts)]
    places = []
    for depth in range(len(parts), -1, -1):
        above, below = "".join(parts[:depth]), parts[depth:]
        if below and below[0][:-1].lower() in replaced:
            places.append(above + home + "".join(below[1:]))
        places.append(above + home + "".join(below))
    return places
