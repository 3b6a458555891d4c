"""The released sizes, from NVIDIA's source, for those who need no weights and should download none."""

from typing import Any, NamedTuple

from lightning_cosmos.networks.cosmos3.files import DEFAULTS


class Cosmos3Release(NamedTuple):
    architecture: dict[str, Any]  # arguments of `Cosmos3DiT`
    text_parameters: float  # of the text tower, with its embedding


# By their Hugging Face ids, in lower case.
COSMOS3_RELEASES = {
    "nvidia/cosmos3-edge": Cosmos3Release({}, 1.68e9),
    "nvidia/cosmos3-nano": Cosmos3Release(DEFAULTS, 7.57e9),
}
