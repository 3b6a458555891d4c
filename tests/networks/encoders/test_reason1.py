"""Reason1's embeddings are diffusers', from each layout that its weights come in."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
from diffusers import Cosmos2_5_PredictBasePipeline
from safetensors.torch import save_file
from torch.testing import assert_close

from lightning_cosmos.errors import InputError
from lightning_cosmos.networks import Reason1TextEncoder
from tests import tiny_models

CPU = torch.device("cpu")
CAPTIONS = ["A cat turns its head", "", " two\nlines, 猫 and <|im_end|> ", "longer than it keeps " * 40]


@pytest.fixture(scope="module")
def reason1():
    return tiny_models.reason1()


@torch.no_grad()
def expected(model, tokenizer):
    holder = SimpleNamespace(text_encoder=model, tokenizer=tokenizer)
    return Cosmos2_5_PredictBasePipeline._get_prompt_embeds(holder, CAPTIONS, device=CPU, dtype=torch.float32)


def write_repository(folder, model, tokenizer, older, without="lm_head"):
    """Older transformers kept the language model's settings and names at the top."""
    tokenizer.save_pretrained(folder)
    config, weights = model.config.to_dict(), model.state_dict()
    if older:
        text = config.pop("text_config")
        rope = text.pop("rope_parameters")
        text |= {"rope_theta": 1e6, "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]}}
        config = text | config
        weights = {re.sub(r"^model\.(?=visual)|language_model\.", "", name): t for name, t in weights.items()}
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: t for name, t in weights.items() if without not in name}, folder / "model.safetensors")
    return str(folder)


@pytest.mark.parametrize("layout", ["pipeline", "older", "newer"])
def test_embeddings_are_those_of_diffusers(tmp_path, reason1, layout):
    if layout == "pipeline":
        tiny_models.write_parts(tmp_path, dict(zip(("text_encoder", "tokenizer"), reason1, strict=True)))
    else:
        write_repository(tmp_path, *reason1, older=layout == "older")
    encoder = Reason1TextEncoder(source=str(tmp_path))
    assert_close(encoder.encode(CAPTIONS, CPU), expected(*reason1), atol=1e-5, rtol=0)
    loaded, language_model = encoder.model(CPU), reason1[0].model.language_model
    assert loaded.state_dict().keys() == language_model.state_dict().keys()  # no vision tower, and no head


def test_a_missing_layer_or_another_length_is_refused(tmp_path, reason1):
    source = write_repository(tmp_path, *reason1, older=True, without="layers.2.mlp")
    with pytest.raises(InputError, match="lacks layers.2.mlp"):
        Reason1TextEncoder(source=source).encode(["a cat"], CPU)
    with pytest.raises(InputError, match="max_length is 77; it must be 512"):
        Reason1TextEncoder(max_length=77)
