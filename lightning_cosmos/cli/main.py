"""Picks the command, and turns a user's mistake into a few lines."""

import atexit
import difflib
import gc
import importlib
import sys

from lightning_cosmos import __version__
from lightning_cosmos.cli.rank_errors import is_news
from lightning_cosmos.errors import CosmosError, InputError, brief, printable_lines
from lightning_cosmos.runs.configs import shipped_configs

COMMANDS = {
    "fit": "train; the same command resumes",
    "validate": "measure the validation loss of a run",
    "evaluate": "compare runs, checkpoints and the base on the same held-out data",
    "sample": "generate a video or image from a run",
    "rollout": "run a robot policy in a simulator, and score it",
    "serve": "answer a robot's requests with a policy's actions",
    "check": "say which files or episodes of a dataset will be used",
    "prepare": "cache latents and text embeddings",
    "export": "write a run's weights for diffusers or NVIDIA's code",
    "plot": "draw the curves of one or more runs",
    "upload": "replay a run's metrics to W&B",
    "pusht": "build the PushT dataset from its demonstrations",
}
_SYNONYMS = {"train": "fit", "resume": "fit", "generate": "sample", "predict": "sample"}
_SYNONYMS |= dict.fromkeys(("eval", "compare", "score"), "evaluate")


def _help() -> str:
    configs = {name: path.read_text().partition("\n")[0].lstrip("# ") for name, path in shipped_configs().items()}
    lines = ["usage: cosmos COMMAND [options]", "", "Train Cosmos video world models and robot policies. First try:"]
    lines += ["  cosmos fit --config quickstart"]
    for title, rows in (("commands (each has --help):", COMMANDS), ("configs (--config NAME, repeatable):", configs)):
        lines += ["", title, *(f"  {name:20}{text}" for name, text in rows.items())]
    return "\n".join([*lines, "", "options:", f"  {'--version':20}print it", f"  {'--traceback':20}show it on errors"])


def _ours_behind(error: BaseException) -> BaseException:
    """jsonargparse wraps what a constructor raises."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, CosmosError):
        cause = cause.__cause__
    return cause or error


def _explain(error: BaseException) -> str | None:
    """What to tell the user, if this is something that they can mend."""
    kind = type(error).__name__
    if isinstance(error, CosmosError):  # a loader worker puts its traceback in front of the message
        return str(error).strip().rpartition(f"errors.{kind}: ")[2]
    if kind == "OutOfMemoryError" or isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return (
            f"Out of memory. {'. '.join(str(error).split('. ')[1:3])}\nLower --data.batch_size and raise "
            "--trainer.accumulate_grad_batches, set --model.activation_checkpointing true, train from a cache, or use "
            "LoRA, --config fsdp or --config context_parallel. Add --dry-run to see which would be enough."
        )
    if kind == "MisconfigurationException" and any(word in str(error).lower() for word in ("gpu", "cuda")):
        remedy = "Try --trainer.accelerator cpu, or --config quickstart."
        return f"This config needs a GPU that is not there ({brief(error)}).\n{remedy}"
    if str(error).startswith("Error(s) in loading state_dict"):
        return f"The checkpoint does not fit this model ({brief(error)}).\nUndo the change, or use another run folder."
    if isinstance(error, OSError) and error.filename:
        return f"Cannot use {error.filename}: {error.strerror}. Check that path, its folders and their permissions."
    return brief(error) if _is_a_mistake(error) or isinstance(error, OSError) else None


def _is_a_mistake(error: BaseException) -> bool:
    return isinstance(error, InputError | ModuleNotFoundError) or type(error).__name__ == "MisconfigurationException"


def _no_such_command(word: str) -> InputError:
    if word.startswith("-"):
        return InputError(f"The command goes before {word}, as in `cosmos fit --config quickstart`.")
    nearest = [_SYNONYMS[word]] if word in _SYNONYMS else difflib.get_close_matches(word, COMMANDS, 1) or ["--help"]
    return InputError(f"There is no command {word!r}. Try `cosmos {nearest[0]}`.")


def main(argv: list[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    show_traceback = "--traceback" in arguments
    command, *rest = [argument for argument in arguments if argument != "--traceback"] or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(f"lightning_cosmos {__version__}" if command == "--version" else _help())
        return 0
    if "" not in sys.path:
        sys.path.append("")  # so that a config can name a class in the current folder
    try:
        if command not in COMMANDS:
            raise _no_such_command(command)
        module = importlib.import_module(f"lightning_cosmos.cli.{command}")
        if argv is None:  # the imports made a million objects that live for ever; not searching them saves seconds
            gc.freeze()
            atexit.register(gc.unfreeze)  # or Triton reports them as leaks
        return module.main(rest) or 0
    except (KeyboardInterrupt, SystemExit) as stop:  # Lightning turns the first into the second, with code 1
        if isinstance(stop, SystemExit) and not isinstance(stop.__context__, KeyboardInterrupt):
            raise
        print("Interrupted.", file=sys.stderr)
        return 130
    except Exception as error:
        cause = _ours_behind(error)
        if show_traceback or (message := _explain(cause)) is None:
            raise
        if argv is not None or is_news(message):
            sys.stderr.write(f"Error: {printable_lines(message)}\n")  # in one piece, as ranks share the stream
        return 2 if _is_a_mistake(cause) else 1
