"""Each released model is known by its shapes, and diffusers knows our files as that model."""

import pytest
import torch
from diffusers import CosmosTransformer3DModel
from diffusers.loaders.single_file_utils import fetch_diffusers_config
from torch.testing import assert_close

from lightning_cosmos.errors import InputError
from lightning_cosmos.networks import CosmosDiT
from lightning_cosmos.networks.recognition import named_release, recognise
from tests.tiny_models import ARCHITECTURE, native_state, transformer, write_native

REASON1 = {"use_crossattn_projection": True, "crossattn_proj_in_channels": 100352}
# Heads, their width, input channels, other settings, and the rope_scale in NVIDIA's code.
MODELS = {
    "Predict2-0.6B-Text2Image": (20, 64, 16, {}, (1, 4, 4)),
    "Predict2-2B-Text2Image": (16, 128, 16, {}, (1, 4, 4)),
    "Predict2-14B-Text2Image": (40, 128, 16, {}, (1, 4, 4)),
    "Predict2-2B-Video2World": (16, 128, 17, {}, (1, 3, 3)),
    "Predict2-14B-Video2World": (40, 128, 17, {}, (20 / 24, 2, 2)),
    "Predict2.5-2B": (16, 128, 17, REASON1, (1, 3, 3)),
    "Predict2.5-14B": (40, 128, 17, REASON1, (1, 3, 3)),
}


def hollow(tensors):
    """The same shapes, in a few bytes."""
    return {name: torch.zeros(()).expand(tensor.shape) for name, tensor in tensors.items()}


def write_release(file, name):
    heads, head_dim, channels, more, _ = MODELS[name]
    with torch.device("meta"):
        model = CosmosTransformer3DModel(channels, 16, heads, head_dim, 1, extra_pos_embed_type=None, **more)
    torch.save(hollow({k: v for k, v in native_state(model).items() if torch.is_tensor(v)}), file)
    return file


@pytest.mark.parametrize("name", MODELS)
def test_a_released_file_gets_its_own_rope_scale(tmp_path, name):
    net = CosmosDiT.from_pretrained(write_release(tmp_path / "model.pt", name), meta_init=True)
    assert net.config["rope_scale"] == MODELS[name][-1]


@pytest.mark.parametrize(
    ("shapes", "file", "name"),
    [
        ("Predict2-0.6B-Text2Image", "model.pt", "Predict2-0.6B-Text2Image"),
        ("Predict2-14B-Video2World", "distilled.pt", "Predict2-14B-Video2World"),
        ("Predict2.5-2B", "model.pt", "Predict2.5-2B/post-trained"),
        ("Predict2.5-2B", "d20b7120-df3e-4911-919d-db6e08bad31c_ema_bf16.pt", "Predict2.5-2B/pre-trained"),
        ("Predict2.5-2B", "post-trained/Distilled/model.pt", "Predict2.5-2B/distilled"),
        ("Predict2.5-2B", "distilled/2B_pre_trained.pt", "Predict2.5-2B/pre-trained"),
        ("Predict2.5-2B", "cosmos-2b-pretrained.pt", "Predict2.5-2B/pre-trained"),
        ("Predict2.5-2B", "pretrained/model.pt", "Predict2.5-2B/post-trained"),  # where people keep any model
        ("Predict2.5-14B", "base/post-trained/model.pt", "Predict2.5-14B/post-trained"),
    ],
)
def test_the_shapes_tell_the_model_and_the_name_its_stage(tmp_path, monkeypatch, shapes, file, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    net = CosmosDiT.from_pretrained(write_release(tmp_path / file, shapes), meta_init=True)
    assert recognise(net, file).name == name


def test_a_file_name_tells_the_size_and_frame_rate_of_video2world():
    release = named_release("nvidia/Cosmos-Predict2-2B-Video2World")
    assert release.size_of("a/model-480p-10fps.pt") == (61, 432, 768, 10)
    assert release.size_of("480p-10fps/model.pt") == release.size_of("model-720p-16fps.pt") == (93, 704, 1280, 16)
    with pytest.raises(InputError, match="No released model is called Predict3. Use one of .*Anima"):
        named_release("Predict3")


def test_another_rope_scale_than_the_releases_is_taken_with_a_warning(tmp_path, caplog):
    file = write_release(tmp_path / "model.pt", "Predict2-2B-Text2Image")
    CosmosDiT(in_channels=16, num_layers=1, rope_scale=(1, 4, 4), meta_init=True).open_weights(str(file), None)
    assert "rope_scale" not in caplog.text
    CosmosDiT(in_channels=16, num_layers=1, meta_init=True).open_weights(str(file), None)
    assert "(1.0, 3.0, 3.0) here, and (1.0, 4.0, 4.0) in Predict2-2B-Text2Image" in caplog.text


def test_a_file_of_no_released_size_has_to_be_told_its_rope_scale(tmp_path):
    file = write_native(tmp_path / "model.pt", transformer())
    with pytest.raises(InputError, match=r"model.pt does not record rope_scale.*--model.pretrained_rope_scale"):
        CosmosDiT.from_pretrained(file)
    assert CosmosDiT.from_pretrained(file, rope_scale=[1.0, 2.0, 2.0]).config["rope_scale"] == (1, 2, 2)


@pytest.mark.parametrize(
    ("key", "model"),
    [
        ("net.control_blocks.0.mlp.weight", "Cosmos Transfer"),
        ("net.blocks.block0.blocks.0.block.attn.to_q.0.weight", "Cosmos 1"),
    ],
)
def test_a_related_model_is_named(tmp_path, key, model):
    torch.save({**native_state(transformer()), key: torch.ones(2, 2)}, tmp_path / "model.pt")
    with pytest.raises(InputError, match=f"holds {model}"):
        CosmosDiT.from_pretrained(tmp_path / "model.pt")


@pytest.mark.parametrize("name", [name for name in MODELS if name.startswith(("Predict2-2B", "Predict2-14B"))])
def test_diffusers_takes_our_file_for_the_model_that_it_came_from(tmp_path, name):
    net = CosmosDiT.from_pretrained(write_release(tmp_path / "model.pt", name), meta_init=True)
    net.write_weights(hollow(net.state_dict()), "nvidia", str(tmp_path / "ours.pt"))
    state = torch.load(tmp_path / "ours.pt")
    assert fetch_diffusers_config(state) == {"pretrained_model_name_or_path": f"nvidia/Cosmos-{name}"}
    assert_close(state["net.pos_embedder.seq"], torch.arange(128.0))
    assert_close(state["net.pos_embedder.dim_spatial_range"], torch.arange(0, 42, 2) / 42)
    assert_close(state["net.pos_embedder.dim_temporal_range"], torch.arange(0, 44, 2) / 44)


def test_from_single_file_needs_no_config(tmp_path, monkeypatch):
    """It takes the config from the hub's cache, where ours stands in for that of the width that is not 2048."""
    repository, commit = tmp_path / "hub/models--nvidia--Cosmos-Predict2-14B-Video2World", "1" * 40
    (model := transformer()).save_config(repository / f"snapshots/{commit}/transformer")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    CosmosDiT(**ARCHITECTURE).write_weights(model.state_dict(), "nvidia", file := str(tmp_path / "model.pt"))
    loaded = CosmosTransformer3DModel.from_single_file(file, local_files_only=True)
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
