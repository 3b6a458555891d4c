"""Which clip or image a table's row means."""

import bisect
import math
import posixpath
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lightning_cosmos.data.folders import names

_MOST_NAMESAKES = 20  # searching more for every row would take quadratic time
_QUOTES = "\"'“”‘’"
_ABSOLUTE = re.compile(r"/|~|\.\./|\w+:/")  # or otherwise rooted where we cannot know


def match_key(path: str) -> str:
    """macOS stores accents decomposed, and editors write them composed."""
    return unicodedata.normalize("NFC", path).replace("\xa0", " ")


def under(folder: str, paths: Sequence[str]) -> Sequence[str]:
    """Of sorted paths, those in this folder and below."""
    return paths[bisect.bisect_left(paths, folder) : bisect.bisect_left(paths, f"{folder}\U0010ffff")]


class Match(NamedTuple):
    media: str | None
    problem: str = ""
    parts: int = 0  # how many agree, if only the ends of the paths do
    origin: tuple[str, ...] = ()  # the row's folders above those parts


_MISSING = Match(None, "there is no such clip or image; correct the name")


class Matcher:
    def __init__(self, root: str, media: Sequence[str]) -> None:
        """`media` is sorted."""
        self._root, self._media = root, media
        self._folded: dict[str, list[str]] = {}
        self._endings: dict[str, dict[str, list[str]]] = {}
        self._folder_names: set[str] = set()

    def scope(self, table: str) -> str:
        """The folder that a table speaks of: its own, or the nearest above it that holds any clip or image."""
        folder = names.folder_of(table)
        while folder and not under(folder, self._media):
            folder = names.folder_of(folder[:-1])
        return folder

    def match(self, table: str, file_names: Sequence[str]) -> list[Match]:
        """An exact path wins. Other rows get the one file whose path ends as theirs does, if no row has it already."""
        if not self._folded:
            for path in self._media:
                self._folded.setdefault(match_key(path).lower(), []).append(path)
            self._folder_names = {name for path in self._folded for name in path.split("/")[:-1]}
        folder, scope = names.folder_of(table), self.scope(table)
        exact = {name: self._exact(folder, name) or self._exact(folder, name.strip(_QUOTES)) for name in file_names}
        loose = {name: self._by_ending(scope, name) for name, media in exact.items() if media is None}
        loose |= self._doubtful(loose, {name: media for name, media in exact.items() if media})
        return [loose.get(name) or Match(exact[name]) for name in file_names]

    def _doubtful(self, loose: Mapping[str, Match], exact: Mapping[str, str]) -> dict[str, Match]:
        """Rows that may mean a namesake in a folder that is not here, such as another split or class."""
        claims: dict[tuple[str, int], set[str]] = {}
        best = dict.fromkeys(exact.values(), math.inf)
        for name, (media, _, parts, _) in loose.items():
            if media:
                claims.setdefault((media, parts), set()).add(_folded_path(name))
                best[media] = max(parts, best.get(media, 0))
        refused = {}
        for name, (media, _, parts, _) in loose.items():
            if media and parts < best[media]:
                refused[name] = _MISSING
            elif media and len(claims[media, parts]) > 1:
                refused[name] = Match(None, f"another row could mean {media} too; give each its path in the folder")
        elsewhere = {loose[name].origin for name in refused} - {()}
        # Where this folder once was. What a row has below such a place must be found below this folder.
        places = {match.origin for match in loose.values() if match.media} - elsewhere
        places |= {()} if exact else set()
        for name, (media, _, _, origin) in loose.items():
            depths = range(bool(_ABSOLUTE.match(_folded_path(name))), len(origin))
            if media and (origin in elsewhere or any(origin[:depth] in places for depth in depths)):
                refused.setdefault(name, _namesake(media))
        return refused

    def _exact(self, folder: str, file_name: str) -> str | None:
        name = file_name.replace("\\", "/")
        candidates = [folder + inside + name for inside in ("", *(f"{home}/" for home in names.MEDIA_FOLDERS))]
        for candidate in (*candidates, name.removeprefix(f"{self._root}/")):
            if "./" in candidate or "//" in candidate:
                candidate = posixpath.normpath(candidate)
            key = match_key(candidate)
            matches = self._folded.get(key.lower(), [])  # Windows and macOS ignore case
            if len(matches) > 1:
                matches = [path for path in matches if match_key(path) == key]
            if matches:
                return matches[0]
        return None

    def _by_ending(self, scope: str, file_name: str) -> Match:
        endings, path = self._endings_in(scope), _folded_path(file_name)
        parts = path.split("/")
        for start in range(len(parts)):
            ending = "/".join(parts[start:])
            whole = endings.get(f"/{ending}")
            if not (files := whole or endings.get(ending)):
                continue
            if 1 < len(files) < _MOST_NAMESAKES:  # masks and control clips are named after their samples
                files = [file for file in files if not names.EXTRA_INPUT_FOLDER.search(file)] or files
            if len(files) > 1:
                return Match(None, f"that could be {' or '.join(files[:3])}; give its path in the folder")
            # What the row has above the ending must be where the folder once was, not another folder of this one.
            above = parts[start - 1]
            is_outside = above not in self._folder_names or (whole and above == names.base_name(scope[:-1]).lower())
            if start and not (is_outside and (whole or _ABSOLUTE.match(path))):
                return _namesake(files[0])
            above_scope = _folded_path(f"{self._root}/{scope}").split("/") if whole else []
            while start and above_scope and parts[start - 1] == above_scope.pop():  # `train/1.png` in a `train`
                start -= 1
            return Match(files[0], parts=len(parts) - start, origin=tuple(parts[:start]))
        return _MISSING

    def _endings_in(self, scope: str) -> dict[str, list[str]]:
        """The files by each ending of their paths, with and without the extension. A whole path starts with a slash."""
        if scope not in self._endings:
            endings = self._endings[scope] = {}
            for path in under(scope, self._media):
                parts = ["", *match_key(path[len(scope) :]).lower().split("/")]
                for start in range(len(parts)):
                    ending = "/".join(parts[start:])
                    for key in (ending, ending.rpartition(".")[0]):
                        endings.setdefault(key, []).append(path)
        return self._endings[scope]


def _namesake(media: str) -> Match:
    return Match(None, f"the only file of that name is {media}; correct the path")


def _folded_path(file_name: str) -> str:
    return posixpath.normpath(match_key(file_name.strip(_QUOTES).strip()).replace("\\", "/").lower())
