"""Turning a path, URL or Hugging Face id into local files."""

import os
import re
from pathlib import Path

from lightning_cosmos import storage
from lightning_cosmos.errors import InputError, brief, optional_import, require

WEIGHT_FILES = (".pt", ".pth", ".safetensors")
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:/(?P<path>[^@]+))?(?:@(?P<revision>.+))?")


def is_hub_id(source: str) -> bool:
    """`owner/name[/path][@revision]`, unless there is a folder called `owner` here, which makes it a path."""
    match = _HUB_ID.fullmatch(source)
    if match is None or os.path.exists(source.partition("/")[0]):
        return False
    return not match["repo"].endswith(WEIGHT_FILES)


def portable(source: str | None) -> str | None:
    """The source spelt so that it means the same from any directory."""
    return source if source is None or is_hub_id(source) else storage.normalize(source)


def locate(source: str | os.PathLike[str], *parts: str) -> Path:
    """The local file or folder for a source. Of a diffusers pipeline, only the folders named in `parts` are fetched."""
    source = os.fspath(source)
    if not storage.is_local(source):
        return _download(source, parts)
    if is_hub_id(source):
        path = _from_hub(source, parts)
        require(path.exists(), f"{source} is no local path, nor in that Hugging Face repository. Check the name.")
        return path
    path = Path(storage.normalize(source))
    if not path.exists():
        raise InputError(f"{source} does not exist. Give a local path, a URL, or a Hugging Face id (owner/name).")
    return path


def locate_whole(source: str) -> Path:
    """A folder with all that it holds, or for the `transformer` of a local pipeline, that pipeline."""
    if not storage.is_local(source):
        return _download(source, (), whole=True)
    folder = _from_hub(source, ()) if is_hub_id(source) else locate(source)
    return folder.parent if folder.name == "transformer" and (folder.parent / "model_index.json").exists() else folder


def component(folder: Path, part: str) -> Path:
    return folder / part if (folder / part).is_dir() else folder


def _download(url: str, parts: tuple[str, ...], whole: bool = False) -> Path:
    names = storage.list_names(url)
    target = storage.cache_dir("weights", url) / storage.name(url)
    if not names and not storage.exists(url):
        raise InputError(f"{url} does not exist. Check the address and the credentials.")
    folders = [part for part in parts if part in names]
    files = [f"{folder}/{name}" for folder in folders for name in storage.list_names(storage.join(url, folder))]
    if whole:
        fs, root = storage.filesystem(url)
        files = [file.removeprefix(f"{root}/") for file in fs.find(root)]
        folders = sorted({os.path.dirname(file) for file in files})
    files += ["model_index.json"] if files and "model_index.json" in names and not whole else []
    for folder in folders or [""]:  # a leftover index or plain file would hide the present weights
        for old in (target / folder).glob("*"):
            if old.suffix in (".json", ".safetensors") and str(old.relative_to(target)) not in (files or names):
                old.unlink(missing_ok=True)
    for name in files or names or [""]:
        fs, path = storage.filesystem(storage.join(url, name))
        stamp = target.parent / "stamps" / fs.ukey(path) if fs.isfile(path) else None
        if stamp and not (stamp.exists() and (target / name).exists()):
            storage.copy(storage.join(url, name), target / name)
            storage.write_bytes(stamp, b"")
    return target


def _from_hub(source: str, parts: tuple[str, ...]) -> Path:
    hub = optional_import("huggingface_hub")
    match = _HUB_ID.fullmatch(source)
    assert match is not None
    repo, inner = match["repo"], match["path"] or ""

    def fetch(*patterns: str) -> Path:
        return Path(hub.snapshot_download(repo, revision=match["revision"], allow_patterns=list(patterns))) / inner

    try:
        if inner:
            return fetch(inner, f"{inner}/*")
        if not parts:
            return fetch("*")
        folder = fetch("config.json", "model_index.json", *(f"{part}/*" for part in parts))
        if (folder / parts[0]).is_dir():
            return folder
        folder = fetch("*.json", "*.model", "merges.txt", "*.safetensors")  # a repository of one model
        return folder if any(folder.glob("*.safetensors")) else fetch("pytorch_model*.bin")
    except hub.errors.GatedRepoError as error:
        raise InputError(
            f"{repo} is gated. Accept its licence at https://huggingface.co/{repo}, then run `hf auth login` or set "
            "HF_TOKEN; or download it elsewhere and give the local path."
        ) from error
    except Exception as error:
        raise InputError(
            f"{source} is no local path, and Hugging Face did not serve it ({brief(error)}). Check the name, your "
            "login (`hf auth login`) and the network, or give a local path."
        ) from error
