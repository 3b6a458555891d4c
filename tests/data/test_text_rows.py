"""Every row of a Reason1 embedding counts, so none is made up or cut off."""

import numpy as np
import pytest
import torch

from lightning_cosmos.data.folders.embeddings import read_embedding
from lightning_cosmos.data.text_rows import with_rows
from lightning_cosmos.errors import InputError
from lightning_cosmos.modules import DiffusionModule
from lightning_cosmos.networks import CosmosDiT
from tests.tiny_models import ARCHITECTURE

WIDTH = 28 * 3584


def embedding(rows, used=None):
    return (torch.arange(rows) < (rows if used is None else used)).half()[:, None].expand(rows, WIDTH)


@pytest.mark.parametrize(("rows", "used", "fault"), [(7, 7, "7 rows"), (513, 513, "513 rows"), (512, 7, "of zeros")])
def test_a_cached_embedding_of_another_length_or_padded_with_zeros_is_refused(rows, used, fault):
    with pytest.raises(InputError, match=f"{fault}.*encode the caption again"):
        with_rows(embedding(rows, used), 512)


def test_a_whole_or_empty_one_passes_and_is_never_cut():
    for text in (embedding(512), embedding(512, 0)):
        assert torch.equal(with_rows(text, 512), text)
    with pytest.raises(InputError, match="text_length is 256"):
        with_rows(embedding(512), 256)


def test_a_short_file_is_refused_as_it_is_read(tmp_path):
    np.save(tmp_path / "kite.npy", embedding(7).numpy())
    with pytest.raises(InputError, match="has 7 rows"):
        read_embedding(tmp_path / "kite.npy")


def test_so_is_a_short_one_in_a_batch_or_a_prompt():
    module = DiffusionModule(net=CosmosDiT(**ARCHITECTURE, crossattn_proj_in_channels=WIDTH))
    with pytest.raises(InputError, match="has 7 rows"):
        module.loss({"video": torch.zeros(1, 16, 1, 2, 2), "t5_text_embeddings": embedding(7)[None]})
    with pytest.raises(InputError, match="has 7 rows"):
        module.generate(embedding(7)[None], num_frames=1, height=2, width=2)
