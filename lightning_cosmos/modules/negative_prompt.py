"""What a model's guidance steers away from, when the caller names nothing."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lightning_cosmos.contracts import TEXT_EMBEDDINGS, Batch, pad_text
from lightning_cosmos.errors import UnavailableEncoder, log
from lightning_cosmos.modules.sampling_settings import SamplingSettings
from lightning_cosmos.networks import TextEncoder
from lightning_cosmos.networks.encoders.text import ClipFormat

_STANDING_EMBEDDINGS = "standing_embeddings"  # in a preview's batch: those of `standing_captions`, by caption
_NOT_STORED = "Run `cosmos prepare` to cache it. That needs captions, not only precomputed embeddings."


class NegativePrompt(SamplingSettings):
    _negative: tuple[Any, Tensor | None] = (None, None)  # the caption with its encoder, and its embedding
    _has_warned_of_no_text = False

    def standing_captions(self) -> list[str]:
        """The captions that sampling needs besides the prompts. A latent cache holds their embeddings too."""
        negative = self._negative_prompt()
        return [] if negative is None else [negative]

    def negative_embedding(self, clips: Sequence[ClipFormat] = ()) -> Tensor | None:
        """That of the model's own negative prompt, (1, tokens, width), or None for no text. It is encoded once.

        Cosmos 3's text encoder words it for the first of `clips`: frames, height, width and frame rate.
        """
        caption = self._negative_prompt(clips)
        if caption is not None and self._negative[0] != self._negative_key(caption):
            try:
                embedding = self.embed(caption).cpu()
            except UnavailableEncoder as error:  # precomputed embeddings must still be enough to sample
                embedding = None
                self._warn_of_no_text(str(error))
            self._negative = self._negative_key(caption), embedding
        return None if caption is None else self._negative[1]

    def _negative_for(self, batch: Batch, has_prompts: bool, clips: Sequence[ClipFormat] = ()) -> Tensor | None:
        """A run that does without its text encoder may have no room for it, and does not load it for this."""
        if (caption := self._negative_prompt(clips)) is None:
            return None
        cached, encoder = batch.get(_STANDING_EMBEDDINGS, {}).get(caption), self.text_encoder
        if isinstance(encoder, TextEncoder) and (uncut := encoder.from_cache(caption)) is not None:
            cached = pad_text(uncut, encoder.padded_length(len(uncut)))[None]
        if cached is not None:
            self._negative = self._negative_key(caption), cached.cpu()
        if has_prompts or TEXT_EMBEDDINGS not in batch or self._negative[0] == self._negative_key(caption):
            return self.negative_embedding(clips)
        self._warn_of_no_text(_NOT_STORED)
        return None

    def _negative_prompt(self, clips: Sequence[ClipFormat] = ()) -> str | None:
        own, release = self._own("negative_prompt"), self._release()
        caption = release.negative_prompt() if own is None and release and self.text_encoder else own
        return None if caption is None else self.worded([caption], clips, negative=True)[0]

    def _negative_key(self, caption: str) -> tuple[str, str | None]:
        return caption, self.text_encoder.fingerprint() if self.text_encoder else None

    def _warn_of_no_text(self, reason: str) -> None:
        if not self._has_warned_of_no_text and self.global_rank == 0:
            log.warning(f"guidance steers away from no text, as the negative prompt has no embedding. {reason}")
        self._has_warned_of_no_text = True
