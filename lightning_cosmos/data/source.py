from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from torch.utils.data import default_collate

from lightning_cosmos import storage
from lightning_cosmos.errors import RunError, explained


class SampleSource(ABC):
    """Numbered samples. `StreamDataModule` adds the order, batches, ranks, validation split and exact resume."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def load(self, index: Any, seed: int) -> dict[str, Any]:
        """One row of a batch, such as `{"video": uint8 (3, T, H, W), "ai_caption": str}`.

        Take all randomness from `seed`. Raise `InputError` if the sample has gone bad, and another takes its place.
        """

    def indices(self) -> Iterable[Any]:
        """What the other methods take. By default the numbers from 0."""
        return range(len(self))

    def bucket(self, index: Any) -> str:
        """Samples of one bucket have the same keys and shapes. Each optimizer step reads from one bucket."""
        return "all"

    def name(self, index: Any) -> str:
        """For messages and the validation split, which then stays as it is when samples are added."""
        return str(index)

    def origin(self, index: Any) -> str:
        """What to name and count when a sample fails, if several samples come from one file."""
        return self.name(index)

    def version(self, index: Any) -> str:
        """Changes with the sample's content, so that a resumed run can tell."""
        return ""

    def collate(self, key: str, values: list[Any]) -> Any:
        """One key of a batch, from its rows."""
        return default_collate(values)

    def require_present(self) -> None:  # noqa: B027 (optional)
        """Called when a sample fails. Raise `RunError` if all are gone: the run then saves and stops."""


def require_folder(folder: str) -> None:
    problem, remedy = f"The data in {storage.redact(folder)} is gone", "Mount or restore it, and start again."
    with explained(RunError, problem, remedy):
        if not storage.list_names(folder):
            raise RunError(f"{problem}. {remedy}")
