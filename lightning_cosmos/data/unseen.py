"""Which validation samples a run has not trained on, from what its checkpoint says of its data."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_cosmos.data import split
from lightning_cosmos.data.stream_module import StreamDataModule

State = Mapping[str, Any]  # a data module's, from a checkpoint


class Unseen:
    def __init__(self, data: StreamDataModule) -> None:
        """`data` has been set up."""
        assert data._source is not None
        self.data, self.source = data, data._source
        self.is_apart = bool(data._val_source)  # validation has samples of its own
        self._everything = split.choose(self.source, data._members, 1, len(self.source))
        self._own_split, self._digests = data.held_out, []
        for held in ({}, self._own_split):
            data._hold_out(held)
            self._digests.append(data._contents)

    def are_of(self, state: State) -> bool:
        """Whether the samples are recognisably that run's, wherever they are now."""
        contents = set(self._everything.values()) - {0}
        return not contents.isdisjoint(state.get("held_out", {}).values()) or state.get("contents") in self._digests

    def _held_by(self, state: State) -> set[str]:
        """A checkpoint of 0.1 lists none. Unless it trained on all, the present options' choice is the best guess."""
        guess = {} if state.get("contents") == self._digests[0] else self._own_split
        return self._everything.keys() & split.follow(self.source, state.get("held_out", guess)).keys()

    def is_guessed(self, state: State) -> bool:
        """Whether nothing confirms which samples that run held out."""
        return not self.is_apart and "held_out" not in state and state.get("contents") not in self._digests

    def hold_out_as(self, states: Sequence[State]) -> None:
        """Validate on what all those runs held out or, if that is too little, on what the first did.

        With no run, all samples are unseen, and up to `max_val_files` are used.
        """
        if self.is_apart:
            return
        if not states:
            self.data.val_fraction = 0
            return self.data._hold_out(self.data.choose_held_out(self.source))
        each = [held for held in map(self._held_by, states) if held] or [set()]
        common = set.intersection(*each)
        self.data._hold_out({name: self._everything[name] for name in (common if len(common) > 1 else each[0])})

    def trained_on(self, state: State) -> list[str]:
        """The validation samples that a run on these samples did not hold out."""
        entries = [] if self.is_apart else [index for bucket in self.data.val_entries.values() for index in bucket]
        return sorted(set(map(self.source.name, entries)) - self._held_by(state))
