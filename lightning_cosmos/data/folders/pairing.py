"""The one rule that gives each clip its caption, and an account of every caption file that it leaves out."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lightning_cosmos.data.folders import names
from lightning_cosmos.data.folders.captions import check_length
from lightning_cosmos.data.folders.layout import Layout, Origin, stem_of
from lightning_cosmos.data.folders.listing import Skipped
from lightning_cosmos.data.folders.matching import Matcher, under
from lightning_cosmos.data.folders.names import base_name, extension, folder_of
from lightning_cosmos.data.folders.tables import Table
from lightning_cosmos.errors import InputError, printable
from lightning_cosmos.storage.reading import UnreadableFile

_MAIN_FILE, _MAIN_TABLE, _OTHER_FILE, _OTHER_TABLE, _LOOSE_ROW, _LAST = range(6)


class CaptionFile(NamedTuple):
    caption: str
    notes: Sequence[str] = ()
    problem: str = ""


class _Offer(NamedTuple):
    rank: float
    file: str
    option: str  # the --data.caption_file that picks it
    caption: str
    problem: str = ""
    row: str = ""


class Pairing:
    """Each clip or image ends up in `captions` or `rejected`."""

    def __init__(
        self,
        root: str,
        layout: Layout,
        candidates: Mapping[str, Mapping[str, Origin]],
        files: Mapping[str, CaptionFile],
        tables: Sequence[Table],
        choice: names.CaptionChoice,
    ) -> None:
        """`candidates` holds each clip's `Layout.caption_files`, and `files` what was read from those."""
        self.captions: dict[str, str] = {}
        self.rejected: dict[str, str] = {}
        self.missing: list[Skipped] = []  # rows that name no file
        self.unread: dict[str, str] = {}
        self.sources: Counter[str] = Counter()
        self._root, self._layout, self._choice = root, layout, choice
        self._matcher = Matcher(root, layout.media)
        self._rows: dict[str, list[_Offer]] = defaultdict(list)
        self._extra_inputs: dict[str, str] = {}
        self._used: set[str] = set()  # the files that gave a caption, or agree with one that did
        self._winners: set[str] = set()
        for table in tables:
            self._add_rows(table)
        for media, origins in candidates.items():
            offers = [self._offer(file, *origin, files[file]) for file, origin in origins.items()]
            self._choose(media, sorted(offers + self._rows.get(media, []), key=lambda offer: offer.rank))
        self._reject_extra_inputs()
        bare = self._without_text()
        for table in tables:
            self._judge(table, bare)
        self._name_strays({*files, *(table.path for table in tables)}, tables, bare)
        self.unread = {file: reason for file, reason in sorted(self.unread.items()) if file not in self._used}
        notes = [(file, read.notes) for file, read in files.items()] + [(t.path, list(t.notes)) for t in tables]
        self.notes = [Skipped(file, note) for file, messages in notes if file in self._winners for note in messages]
        self._check_choice()

    def _offer(self, file: str, pattern: str, is_main: bool, read: CaptionFile) -> _Offer:
        rank = _MAIN_FILE if is_main else _OTHER_FILE
        if self._choice.caption_column and extension(file) != "json":  # it has no such column
            rank = _LAST
        return _Offer(rank, file, pattern, read.caption, read.problem)

    def _add_rows(self, table: Table) -> None:
        if not table.rows:
            return
        place = "" if _is_outside(table) else table.path
        others = [other for row in table.rows for other in row.others]
        matches = self._matcher.match(place, [row.file_name for row in table.rows])
        samples, extras = {match.media for match in matches}, self._matcher.match(place, [name for _, name in others])
        for (column, _), (media, *_) in zip(others, extras, strict=True):
            is_input = not table.problem or names.EXTRA_INPUT_COLUMN.search(column)  # else it may be `duplicate_of`
            if media is not None and media not in samples and is_input:
                self._extra_inputs.setdefault(media, f"only the column `{column}` of {table.path} names it")
        if table.problem or (self._choice.caption_file or table.path) != table.path:
            return
        rank, missing = _MAIN_TABLE if _is_main(table) else _OTHER_TABLE, []
        for row, (media, problem, parts, _) in zip(table.rows, matches, strict=True):
            where = f"{table.unit} {row.number} of {table.path}"
            if media is None:
                missing.append(Skipped((folder_of(place) + row.file_name)[:500], f"named on {where}, but {problem}"))
            elif row.caption:
                row_rank = _LOOSE_ROW + 1 / (1 + parts) if parts else rank  # the more of its path agrees, the better
                self._rows[media].append(_Offer(row_rank, table.path, table.path, row.caption, row=where))
        if len(missing) == len(matches) and rank != _MAIN_TABLE:  # it is about other files
            self.unread[table.path] = f"no row finds its file: {missing[0].path} is {missing[0].reason}"
        else:
            self.missing += missing

    def _choose(self, media: str, offers: list[_Offer]) -> None:
        # A JSON file may be about something else, so its faults count last, and only where captions are expected.
        winner = next((o for o in offers if o.caption or (o.problem and extension(o.file) != "json")), None)
        expected = (o for o in offers if o.problem and (self._choice.caption_file or "caption" in o.option))
        winner = winner or next(expected, None)
        for offer in offers:
            if offer is winner or (winner and offer.caption and offer.caption == winner.caption):
                self._used.add(offer.file)
            elif offer.problem and (not winner or "caption" in offer.option):
                self.unread.setdefault(offer.file, offer.problem)
            elif offer.caption and winner:
                remedy = "--data.caption_file picks one"
                self.unread.setdefault(offer.file, f"{winner.option} comes before {offer.option}; {remedy}")
        if winner is None:
            self.captions[media] = ""
            return
        rival = next((o for o in offers if o.row and o.rank == winner.rank and o.caption != winner.caption), None)
        try:
            if winner.problem:
                raise UnreadableFile(winner.problem)
            check_length(winner.caption)
        except UnreadableFile as error:
            self._reject(media, winner, f"its caption {f'on {winner.row}' if winner.row else winner.file}: {error}")
            return
        if rival:
            remedy = "keep one" if rival.file == winner.file else "pick a table with --data.caption_file"
            problem = f"{rival.row} gives it a second, different caption, after {winner.row}; {remedy}"
            self._reject(media, winner, problem)
            self._used.add(rival.file)
        else:
            self.captions[media] = winner.caption
            self.sources[winner.option] += 1
            self._winners.add(winner.file)

    def _reject(self, media: str, winner: _Offer, problem: str) -> None:
        if winner.rank > _MAIN_TABLE and self._layout.embedding_file(media):  # it needs no caption
            self.captions[media] = ""
        else:
            self.rejected[media] = problem

    def _without_text(self) -> list[str]:
        return [media for media, text in self.captions.items() if not text and not self._layout.embedding_file(media)]

    def _reject_extra_inputs(self) -> None:
        """Masks and control clips. A caption of its own makes any file a sample."""
        bare = self._without_text()
        owners: dict[str, list[str]] = defaultdict(list)
        for media in self._layout.media if bare else ():
            if not names.EXTRA_INPUT_FOLDER.search(media):
                owners[stem_of(media)].append(media)
        paths = {media.rpartition(".")[0]: media for media in self._layout.media} if bare else {}
        for media in bare:
            stem, reason = media.rpartition(".")[0], self._extra_inputs.get(media)
            if not reason and names.EXTRA_INPUT_ENDING.search(stem):
                owner = paths.get(names.EXTRA_INPUT_ENDING.sub("", stem))
                reason = owner and f"by its name it belongs to {owner}"
            if not reason and (folder := names.EXTRA_INPUT_FOLDER.search(media)):
                near = under(media[: folder.start(1)], owners.get(names.EXTRA_INPUT_ENDING.sub("", stem_of(media)), ()))
                reason = f"by its folder it belongs to {near[0]}" if near else None
            if reason:
                self.rejected[media] = f"a mask or control input: {reason}; to train on it, give it a caption"
                del self.captions[media]

    def _judge(self, table: Table, bare: Sequence[str]) -> None:
        """A table that was meant to give captions, and does not, stops everything unless other files stand in."""
        if (table.rows and not table.problem) or (self._choice.caption_file or table.path) != table.path:
            return
        scope = self._matcher.scope(table.path)
        lacking = len(under(scope, bare))
        if not table.problem:
            if lacking and (_is_main(table) or names.CAPTION_WORD.search(table.path)):
                self.unread[table.path] = "it has no rows; fill it in or delete it"
            return
        is_needed = 2 * lacking > len(under(scope, self._layout.media))
        if _is_main(table):
            is_fatal = is_needed or bool(lacking and table.is_malformed)
        else:
            is_fatal = is_needed and table.is_malformed and table.mentions_captions and table.mentions_media
        if is_fatal or self._choice.caption_file:
            place = table.path if _is_outside(table) else f"{self._root}/{table.path}"
            raise InputError(printable(f"{place}: {table.problem}"))
        if lacking or table.mentions_captions:
            self.unread[table.path] = table.problem

    def _name_strays(self, read: set[str], tables: Sequence[Table], bare: Sequence[str]) -> None:
        """Files that look like captions, and were never opened."""
        if self._choice.caption_file and self.sources:
            return
        bare_stems, unsupported = set(map(stem_of, bare)), {stem_of(path) for path, _ in self._layout.skipped}
        with_lists = {folder_of(table.path) for table in tables if extension(table.path) == "txt"}
        for path in self._layout.others:
            if path in read:
                continue
            name, kind = base_name(path).lower(), extension(path)
            if names.NOT_CAPTIONS.match(name) or stem_of(path) in unsupported:
                continue
            if kind in names.UNSUPPORTED_TABLES:
                self.unread[path] = f".{kind} tables are not supported; save it as CSV or JSON Lines"
            elif name in names.CAPTION_LISTS:
                self.unread[path] = "there is no list of files beside it; add a videos.txt or images.txt"
            elif name in names.FILE_LISTS:
                if folder_of(path) not in with_lists:
                    self.unread[path] = "there is no list of captions beside it; add a prompts.txt"
            elif kind in names.CAPTION_EXTENSIONS or (
                kind == "json" and (stem_of(path) in bare_stems or names.CAPTION_WORD.search(path))
            ):
                self.unread[path] = (
                    "its name and place make it no file's caption; move it, or give a pattern such as "
                    "--data.caption_file labels/NAME.txt"
                )

    def _check_choice(self) -> None:
        """An option that picks nothing is a mistake, and must not train a model without text."""
        keyed = any(extension(option) not in names.CAPTION_EXTENSIONS for option in self.sources)
        for option, value in self._choice._asdict().items():
            if value and self._layout.media and not (self.sources if option == "caption_file" else keyed):
                seen = [f" {path}: {reason}." for path, reason in [*self.rejected.items(), *self.unread.items()][:3]]
                raise InputError(printable(f"--data.{option} {value} gives no caption in {self._root}.{''.join(seen)}"))


def _is_main(table: Table) -> bool:
    return base_name(table.path).lower() in names.MAIN_TABLES


def _is_outside(table: Table) -> bool:
    return table.path.startswith("/") or "://" in table.path
