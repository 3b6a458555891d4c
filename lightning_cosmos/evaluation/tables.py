"""Results as tables of plain text, for the terminal and the page alike."""

import json
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from lightning_cosmos.errors import printable
from lightning_cosmos.evaluation.comparison import BASELINES, BETTER, OTHER_ACTIONS_LOSS, SCORES, TIE, Result
from lightning_cosmos.evaluation.keys import LEAST_RATIO

MAX_MODELS = len(ascii_uppercase)
_NOTHING = "-"
_MOST_CHARACTERS = 60  # of an option's value


class Table(NamedTuple):
    head: list[str]
    rows: list[list[str]]


def letters(results: Sequence[Result]) -> list[str]:
    """Paths are too long to head a column, and need not differ."""
    return list(ascii_uppercase[: len(results)])


def legend(results: Sequence[Result]) -> list[str]:
    lines = []
    for letter, result in zip(letters(results), results, strict=True):
        details = [f"iteration {result['iteration']}"] if result["iteration"] is not None else []
        details += ["EMA weights"] if result["weights"] == "ema" else []
        lines.append(printable(f"{letter}: {result['run']}" + (f" ({', '.join(details)})" if details else "")))
    first = results[0]
    counts = f"{first['samples']} samples of {first['files']} files"
    counts += f", {first['generated']} of them generated" if first["generated"] else ""
    return [*lines, printable(f"On {counts}" + (f": {first['data']}" if first.get("data") else ""))]


def summary(results: Sequence[Result]) -> list[Table]:
    tables = [_scores(results), _differences(results), _by_length(results), _options(results)]
    return [table for table in tables if table.rows]


def _scores(results: Sequence[Result]) -> Table:
    def row(title: str, name: str) -> list[str]:
        return [title, *(_with_error(result[name], result[f"{name}_stderr"]) for result in results)]

    rows = []
    for name, score in SCORES.items():
        if any(result[name] is not None for result in results):
            rows.append(row(f"{score.title} {'↑' if score.higher_is_better else '↓'}", name))
            rows += [row("  repeating the last frame", BASELINES[name])] if name in BASELINES else []
        if name == "val_loss" and any(result[OTHER_ACTIONS_LOSS] is not None for result in results):
            rows.append(row("  with other actions", OTHER_ACTIONS_LOSS))
        if name == "val_loss" and (count := min(len(result["by_noise_level"]) for result in results)) > 1:
            for level in range(count):
                title = f"  noise level {level + 1}" + {0: " (least)", count - 1: " (most)"}.get(level, "")
                rows.append([title, *(number(result["by_noise_level"][level]["val_loss"]) for result in results)])
    return Table(["Score ± standard error", *letters(results)], rows)


def _differences(results: Sequence[Result]) -> Table:
    """Each against the first and the one before it, and against repeating a frame and other actions."""
    names, rows = letters(results), []
    for name, score in SCORES.items():
        found = []
        for place, result in enumerate(results):
            earlier = sorted({0, place - 1}) if place else []
            found += [(f"{names[place]} - {names[other]}", result["against"][other].get(name)) for other in earlier]
        for key, title in (("against_repeating", "repeating"), ("against_other_actions", "other actions")):
            found += [(f"{n} - {title}", result[key].get(name)) for n, result in zip(names, results, strict=True)]
        for index, (pair, gap) in enumerate(each for each in found if each[1]):
            interval = _NOTHING if gap["low"] is None else f"{gap['low']:+.3g} to {gap['high']:+.3g}"
            rows.append(
                ["" if index else score.title, pair, number(gap["difference"], "+.3g"), interval, gap["verdict"]]
            )
    return Table(["Paired", "", "Difference", "95% interval", "Verdict"], rows)


def _by_length(results: Sequence[Result]) -> Table:
    rows = [
        [str(same[0]["frame"]), *(number(each["psnr"]) for each in same), number(same[0]["repeat_psnr"])]
        for same in zip(*(result["by_rollout_length"] for result in results), strict=False)
    ]
    return Table(["PSNR (dB) at a rollout's frame", *letters(results), "repeating"], rows)


def _options(results: Sequence[Result]) -> Table:
    def text(options: dict[str, Any], key: str) -> str:
        value = options.get(key, _NOTHING)
        whole = printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        return whole if len(whole) <= _MOST_CHARACTERS else f"…{whole[1 - _MOST_CHARACTERS :]}"

    options = [result.get("options", {}) for result in results]
    keys = dict.fromkeys(key for each in options for key in each)
    rows = [[printable(key), *(text(each, key) for each in options)] for key in keys]
    return Table(["Options that differ", *letters(results)], rows)


def by_file(results: Sequence[Result], name: str) -> Table:
    files = [file for file, scores in results[0]["by_file"].items() if name in scores]
    rows = [[printable(file), *(number(result["by_file"][file].get(name)) for result in results)] for file in files]
    return Table([SCORES[name].title, *letters(results)], rows)


def conclusions(results: Sequence[Result]) -> list[str]:
    """The order by validation loss, where all losses can be compared, and the notes."""
    notes = [printable(note) for note in dict.fromkeys(note for result in results for note in result["notes"])]
    for letter, result in zip(letters(results), results, strict=True):
        own, other = result["val_loss"], result[OTHER_ACTIONS_LOSS]
        if isinstance(own, float) and isinstance(other, float) and other < LEAST_RATIO * own:
            notes.append(f"{letter} hardly follows its actions: its loss is about the same with another sample's.")
    gaps = [each.get("val_loss", {}) for result in results for each in result["against"]]
    if not gaps or any(gap.get("low") is None for gap in gaps):
        return notes
    names, order = letters(results), sorted(range(len(results)), key=lambda place: results[place]["val_loss"])
    line = names[order[0]]
    for ahead, behind in zip(order, order[1:], strict=False):
        verdict = results[max(ahead, behind)]["against"][min(ahead, behind)]["val_loss"]["verdict"]
        line += f" {'≈' if verdict == TIE else '<'} {names[behind]}"
    key = f"< is {BETTER}" if "≈" not in line else f"≈ is a tie, {TIE}"
    return [f"By validation loss, the best first: {line} ({key})", *notes]


def as_text(results: Sequence[Result]) -> str:
    """What `cosmos evaluate` prints for the results of `evaluate_runs`."""
    blocks = [legend(results)]
    for table in summary(results):
        widths = [max(map(len, column)) for column in zip(table.head, *table.rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (table.head, *table.rows)]
        blocks.append([lines[0], "-" * max(map(len, lines)), *lines[1:]])
    return "\n\n".join("\n".join(block) for block in (*blocks, conclusions(results)) if block)


def number(value: float | None, style: str = ".4g") -> str:
    return _NOTHING if value is None else format(value, style)


def _with_error(value: float | None, stderr: float | None) -> str:
    if value is None or stderr is None:
        return number(value)
    return f"{value:.4g} ± {float(format(stderr, '.2g')):g}"  # 110, not 1.1e+02
