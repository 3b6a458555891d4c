import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from lightning_cosmos.errors import InputError
from lightning_cosmos.networks import T5TextEncoder, WanTokenizer
from tests import tiny_models
from tests.media.clips import numbered

CPU = torch.device("cpu")


@pytest.fixture
def pipeline(tmp_path):
    return tiny_models.write_pipeline(tmp_path / "base")


@torch.no_grad()
def test_wan_latents_are_the_normalised_posterior_mean(pipeline):
    pixels = torch.from_numpy(numbered(18, 32, 32)).view(2, 9, 32, 32, 3).permute(0, 4, 1, 2, 3)
    vae, tokenizer = tiny_models.vae(), WanTokenizer(source=str(pipeline))
    mean, std = (torch.tensor(vae.config[name]).view(16, 1, 1, 1) for name in ("latents_mean", "latents_std"))
    raw = vae.encode(pixels / 127.5 - 1).latent_dist.mode()
    with torch.autocast("cpu", torch.bfloat16):  # the trainer's precision must not reach it
        latents = tokenizer.encode(pixels)
    assert latents.shape == (2, 16, *tokenizer.latent_size(9, 32, 32)) == (2, 16, 3, 4, 4)
    assert_close(latents, (raw - mean) / std, atol=1e-5, rtol=0)
    assert_close(tokenizer.decode(latents).float(), (vae.decode(raw).sample + 1) * 127.5, atol=0.51, rtol=0)
    assert_close(tokenizer.encode(pixels[:, :, :5]), latents[:, :, :2])  # given frames rely on this causality


def test_real_t5_by_hub_id_matches_transformers_padded_batch():
    from transformers import AutoTokenizer, T5EncoderModel

    name, captions = "google-t5/t5-small", ["A robot arm lifts a red cube.", "", "café " * 40]
    batch = AutoTokenizer.from_pretrained(name)(
        captions, padding="max_length", truncation=True, max_length=24, return_tensors="pt"
    )
    with torch.no_grad():
        expected = T5EncoderModel.from_pretrained(name)(**batch).last_hidden_state * batch.attention_mask[..., None]
    assert batch.attention_mask.sum(1).tolist()[1:] == [1, 24]
    assert_close(T5TextEncoder(source=name, max_length=24).encode(captions, CPU), expected, atol=1e-5, rtol=0)


def test_loading_is_frozen_and_leaves_no_trace(pipeline):
    for encoder in (WanTokenizer(source=str(pipeline)), T5TextEncoder(source=str(pipeline))):
        state = torch.get_rng_state()
        model = encoder.model(CPU)
        assert torch.equal(state, torch.get_rng_state())
        assert not model.training and not any(parameter.requires_grad for parameter in model.parameters())
        assert len(pickle.dumps(encoder)) < 10_000


@pytest.mark.parametrize(("kind", "part"), [(WanTokenizer, "vae"), (T5TextEncoder, "text_encoder")])
def test_an_encoder_never_runs_on_partly_random_weights(pipeline, kind, part):
    file = next((pipeline / part).glob("*.safetensors"))
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    name = next(name for name in weights if name.startswith("encoder.") and "embed" not in name)
    save_file({key: value for key, value in weights.items() if key != name}, file, {"format": "pt"})
    with pytest.raises(InputError, match=f"lacks {name}"):
        kind(source=str(pipeline)).model(CPU)
    save_file({**weights, name: torch.ones(3, 5)}, file, {"format": "pt"})
    with pytest.raises(InputError, match="cannot load"):
        kind(source=str(pipeline)).model(CPU)
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(InputError, match="cannot load"):
        kind(source=str(pipeline)).model(CPU)


def test_sources_that_hold_something_else(pipeline):
    native = tiny_models.write_native(pipeline / "model.pt", tiny_models.transformer())
    shutil.copytree(pipeline / "text_encoder", pipeline / "reason")
    (pipeline / "reason/config.json").write_text('{"model_type": "qwen2_5_vl"}')
    for kind, source, message in [
        (WanTokenizer, native, "holds no vae.*--model.tokenizer.source"),
        (T5TextEncoder, pipeline / "transformer", "holds no text_encoder.*--model.text_encoder.source"),
        (WanTokenizer, pipeline / "text_encoder", "another model than the Wan2.1 VAE"),
        (T5TextEncoder, pipeline / "text_encoder", "no tokenizer.json"),
        (T5TextEncoder, pipeline / "reason", "Set --model.text_encoder to Reason1TextEncoder"),
    ]:
        with pytest.raises(InputError, match=message):
            kind(source=str(source)).model(CPU)
