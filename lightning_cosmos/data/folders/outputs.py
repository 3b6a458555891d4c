"""What runs and commands have written inside a data folder. None of it is training data."""

import re
from collections.abc import Mapping
from contextlib import suppress

from lightning_cosmos import storage
from lightning_cosmos.data.folders import names
from lightning_cosmos.data.folders.listing import Skipped
from lightning_cosmos.data.folders.matching import under
from lightning_cosmos.media.writing import OUTPUT_MARK
from lightning_cosmos.storage.reading import Source, UnreadableFile

_IN_A_RUN = re.compile(r"metrics(\.eval)?\.jsonl$|held_out\.txt$|(checkpoints|samples)/iter_\d|shapes-\d+x\d+/|wandb/")
# Callbacks and loggers write these wherever they are told to, also in a Trainer that stores no config.
_OUTPUT = re.compile(
    r"/(iter_\d{9}(?:\.|/)|lightning_logs/|wandb/(?:(?:offline-)?run-\d|latest-run)|metrics(?:\.eval)?\.jsonl$"
    r"|files/\d+-[\d.]+\.json$|(?:latents|text)/[\da-f-]{24,}\.safetensors)"
)
_DEFAULT_NAME = re.compile(r"(?:^|/)(sample-\d+\.mp4|curves\.png)$")
_MARK_BYTES = 2048
_REMEDY = "to train on it, copy it elsewhere under another name"


def without_outputs(root: str, stamps: Mapping[str, str]) -> tuple[dict[str, str], list[Skipped], list[str]]:
    """The other files; the folders that held clips or images; and files that are output unless they have a caption."""
    paths = sorted(stamps)
    configs = [path for path in paths if path.endswith("config.yaml") and names.base_name(path) == "config.yaml"]
    runs = [names.folder_of(path) for path in configs if _is_a_run(root, path, paths)]
    dropped = {  # a run may have been written into a folder of data, so its other files stay
        path: run or path[: path.find("/") + 1]
        for run in runs
        for path in under(run, paths)
        if _IN_A_RUN.match(path, len(run))
    }
    for path in paths:
        if path not in dropped and (found := _OUTPUT.search(f"/{path}")):
            dropped[path] = path[: path.find("/", found.start()) + 1] or names.folder_of(path) + "iter_*"
    places = {place for path, place in dropped.items() if names.extension(path) in names.MEDIA_EXTENSIONS}
    kept = {path: stamp for path, stamp in stamps.items() if path not in dropped}
    skipped = [Skipped(place, f"the output of a training run; {_REMEDY}") for place in sorted(places)]
    nested = tuple(filter(None, runs))
    return kept, skipped, [path for path in kept if runs and (_DEFAULT_NAME.search(path) or path.startswith(nested))]


def is_marked(source: Source) -> bool:
    """Pictures keep their comment near the start, and an mp4 at the end."""
    source.seek(0)
    start = source.read(_MARK_BYTES)
    source.seek(max(source.size - _MARK_BYTES, 0))
    return OUTPUT_MARK.encode() in start + source.read(_MARK_BYTES)


def _is_a_run(root: str, config: str, paths: list[str]) -> bool:
    folder = names.folder_of(config)
    if not any(_IN_A_RUN.match(path, len(folder)) for path in under(folder, paths)):
        return False
    with suppress(UnreadableFile), Source(storage.join(root, config)) as source:
        return b"lightning_cosmos" in source.read(1 << 20)
    return True
