import json
import socket
from fractions import Fraction

import pytest
import torch
from diffusers.loaders.single_file_utils import convert_cosmos_transformer_checkpoint_to_diffusers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from lightning_cosmos import storage
from lightning_cosmos.errors import InputError
from lightning_cosmos.networks import CosmosDiT, T5TextEncoder, WanTokenizer
from lightning_cosmos.networks.predict.files import open_pretrained
from tests import tiny_models
from tests.tiny_models import native_state, transformer, write_native, write_pipeline

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
ROPE = {"rope_scale": (1, 3, 3)}  # which a single file does not record


def assert_same_weights(net, model):
    assert_close(dict(net.state_dict()), dict(model.state_dict()), atol=0, rtol=0)


def change_config(folder, **changes):
    file = folder / "transformer/config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), **changes}))


@pytest.mark.parametrize("predict2_5", [False, True])
@pytest.mark.parametrize("sharded", [False, True])
def test_diffusers_folder(tmp_path, sharded, predict2_5):
    write_pipeline(tmp_path, sharded=sharded, predict2_5=predict2_5)
    assert (tmp_path / WEIGHTS).exists() != sharded
    for source in (tmp_path, str(tmp_path / "transformer")):
        net = CosmosDiT.from_pretrained(source)
        assert_same_weights(net, transformer(predict2_5=predict2_5))
        assert net.config.items() >= tiny_models.ARCHITECTURE.items()


@pytest.mark.parametrize("predict2_5", [False, True])
def test_nvidia_file_gives_the_average_unless_told_otherwise(tmp_path, predict2_5):
    plain, averaged = (transformer(seed, predict2_5=predict2_5) for seed in (0, 1))
    converted = convert_cosmos_transformer_checkpoint_to_diffusers(native_state(plain))
    assert_close(converted, dict(plain.state_dict()), atol=0, rtol=0)  # so the file is in the real layout
    both = write_native(tmp_path / "both.pt", plain, averaged)
    for ema, expected in ((None, averaged), (True, averaged), (False, plain)):
        assert_same_weights(CosmosDiT.from_pretrained(both, ema=ema, **ROPE), expected)
    alone = write_native(tmp_path / "alone.pt", plain)
    assert_same_weights(CosmosDiT.from_pretrained(alone, **ROPE), plain)
    with pytest.raises(InputError, match="no `net_ema.` weights"):
        CosmosDiT.from_pretrained(alone, ema=True)


def test_half_precision_weights_load_as_float32_and_keep_their_fingerprint(tmp_path):
    half = transformer().bfloat16()
    file = write_native(tmp_path / "half.pt", half)
    assert_same_weights(CosmosDiT.from_pretrained(file, **ROPE), half.float())
    sources = (file, write_pipeline(tmp_path / "same"), write_pipeline(tmp_path / "other", seed=1))
    first, same, other = (open_pretrained(source).fingerprint() for source in sources)
    assert first == same != other


@pytest.mark.parametrize(
    ("native", "name", "shape", "message"),
    [
        (False, "transformer_blocks.1.attn2.to_v.weight", None, "is missing"),
        (False, "transformer_blocks.1.attn2.to_v.bias", (32,), "has no place"),
        (False, "proj_out.weight", (3, 5), r"is \(3, 5\) instead of \(64, 32\)"),
        (True, "net.blocks.1.cross_attn.v_proj.weight", None, "is missing"),
        (True, "net.x_embedder.proj.1.weight", None, "is missing"),
        (True, "net.x_embedder.proj.1.weight", (32,), "is missing, or has too few"),
        (True, "net.blocks.1.cross_attn.k_img.weight", (32, 32), "has no place"),
        (True, "net.blocks.1.mlp.layer2.weight", (3, 5), r"is \(3, 5\) instead of \(32, 64\)"),
    ],
)
def test_a_bad_tensor_is_named_as_its_file_spells_it(tmp_path, native, name, shape, message):
    state = native_state(transformer()) if native else load_file(write_pipeline(tmp_path) / WEIGHTS)
    state = {key: value for key, value in state.items() if key != name} | ({name: torch.ones(shape)} if shape else {})
    torch.save(state, tmp_path / "model.pt") if native else save_file(state, tmp_path / WEIGHTS)
    with pytest.raises(InputError, match=f"{name} {message}"):
        CosmosDiT.from_pretrained(tmp_path / "model.pt" if native else tmp_path, **ROPE)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: next(folder.glob("transformer/*00002*")).unlink(), "Cannot read the weights.*00002"),
        (lambda folder: next(folder.glob("transformer/*00002*")).write_bytes(b"version https"), "Download them again"),
        (lambda folder: (folder / "transformer/config.json").unlink(), "has no config.json"),
        (lambda folder: change_config(folder, _class_name="FluxTransformer2DModel"), "holds a Flux"),
        (lambda folder: change_config(folder, extra_pos_embed_type="learnable"), "Cosmos 1"),
        (lambda folder: change_config(folder, _cosmos_format_version=2), "Upgrade"),
    ],
)
def test_unusable_folders(tmp_path, spoil, message):
    spoil(write_pipeline(tmp_path, sharded=True))
    with pytest.raises(InputError, match=message):
        CosmosDiT.from_pretrained(tmp_path)


def test_unusable_files(tmp_path):
    file = tmp_path / "model.pt"
    whole = write_native(file, transformer()).read_bytes()
    for content, message in [
        ({"net.x": Fraction(1, 2)}, "could run code"),
        ([torch.ones(1)], "holds no state dict"),
        (whole[: len(whole) // 2], "Download them again"),
        (whole[:20_000], "Download them again"),
        (b"", "Download them again"),
        (b"<html>Not found</html>", "damaged"),
    ]:
        file.write_bytes(content) if isinstance(content, bytes) else torch.save(content, file)
        with pytest.raises(InputError, match=message):
            CosmosDiT.from_pretrained(file)


def test_settings_cannot_contradict_the_folder(tmp_path):
    with pytest.raises(InputError, match=r"rope_scale is \(1, 1, 1\) here and \(1.0, 3.0, 3.0\)"):
        CosmosDiT.from_pretrained(write_pipeline(tmp_path), rope_scale=(1, 1, 1))


def test_local_paths_touch_no_network(tmp_path, monkeypatch):
    write_pipeline(tmp_path / "models/tiny")  # relative to here, it looks just like a hub id
    monkeypatch.chdir(tmp_path)
    attempts = []

    def refuse(*arguments, **options):
        attempts.append(arguments)
        raise OSError("no network")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    CosmosDiT.from_pretrained("models/tiny")
    WanTokenizer(source="models/tiny").model(torch.device("cpu"))
    T5TextEncoder(source="models/tiny").model(torch.device("cpu"))
    for typo in ("models/tinny", "./elsewhere/tiny", "elsewhere/model.pt", "tiny", str(tmp_path / "gone")):
        with pytest.raises(InputError, match="does not exist"):
            CosmosDiT.from_pretrained(typo)
    assert not attempts


def test_weights_on_s3_are_fetched_again_when_they_change(tmp_path, bucket):
    for seed, sharded in ((0, True), (1, False)):
        folder = write_pipeline(tmp_path / str(seed), seed, sharded=sharded)
        storage.remove(f"{bucket}/base")
        for file in folder.glob("transformer/*"):
            storage.copy(file, f"{bucket}/base/transformer/{file.name}")
        storage.copy(write_native(tmp_path / "model.pt", transformer(seed)), f"{bucket}/model.pt")
        for name in ("base", "base/transformer", "model.pt"):
            assert_same_weights(CosmosDiT.from_pretrained(f"{bucket}/{name}", **ROPE), transformer(seed))
    with pytest.raises(InputError, match="does not exist"):
        CosmosDiT.from_pretrained(f"{bucket}/typo")
