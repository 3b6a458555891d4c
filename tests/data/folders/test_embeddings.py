import os
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from lightning_cosmos import storage
from lightning_cosmos.data.folders.embeddings import read_embedding
from lightning_cosmos.storage.reading import UnreadableFile
from tests.media.clips import damage

EMBEDDING = np.random.default_rng(0).normal(size=(5, 8)).astype(np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("embeddings")


@given(st.integers(0, 5), st.sampled_from(["<f2", "<f4", ">f4", "<f8"]), st.sampled_from("CF"))
def test_nvidias_pickles_in_any_protocol(folder, protocol, dtype, order):
    array = EMBEDDING.astype(dtype, order=order)
    (path := folder / "a.pickle").write_bytes(pickle.dumps([array], protocol))
    loaded = read_embedding(path)
    assert loaded.dtype == (np.float16 if dtype == "<f2" else np.float32)
    assert loaded.flags.writeable
    assert np.array_equal(loaded, array)


def test_a_pickle_from_numpy_1_on_s3(bucket):
    storage.write_bytes(f"{bucket}/a.pickle", pickle.dumps([EMBEDDING], 2).replace(b"numpy._core", b"numpy.core"))
    assert np.array_equal(read_embedding(f"{bucket}/a.pickle"), EMBEDDING)


def test_nothing_loaded_can_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "a.pickle").write_bytes(pickle.dumps([MakesAFolder()]))
    np.save(tmp_path / "a.npy", np.array([MakesAFolder()]), allow_pickle=True)
    for name, reason in [("a.pickle", "asks for 'posix.mkdir'"), ("a.npy", "Object arrays")]:
        with pytest.raises(UnreadableFile, match=reason):
            read_embedding(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (pickle.dumps([EMBEDDING, EMBEDDING]), "not a list of one array"),
        (pickle.dumps([EMBEDDING[0]]), r"shape \(8,\)"),
        (pickle.dumps([EMBEDDING.astype(object)]), "does not hold floats"),
        (pickle.dumps([EMBEDDING * np.inf]), "NaN or infinity"),
        (pickle.dumps([torch.ones(2, 2)]), "only NumPy arrays"),
        (b"\x80\x04]r\xff\xff\xff\x7f.", "more than an array"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_pickles_are_refused(tmp_path, content, reason):
    (tmp_path / "a.pickle").write_bytes(content)
    with pytest.raises(UnreadableFile, match=reason):
        read_embedding(tmp_path / "a.pickle")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_wide_safetensors_with_a_batch_axis_and_a_mask(tmp_path, dtype):
    tensor = torch.randn(1, 2, 100_000).to(dtype)
    save_file({"hidden": tensor, "mask": torch.ones(2, dtype=torch.int64)}, tmp_path / "a.safetensors")
    assert np.array_equal(read_embedding(tmp_path / "a.safetensors"), tensor[0].float().numpy())


def test_several_tensors_need_the_known_name(tmp_path):
    save_file({"a": torch.zeros(2, 2), "t5_text_embeddings": torch.tensor(EMBEDDING)}, tmp_path / "a.safetensors")
    assert np.array_equal(read_embedding(tmp_path / "a.safetensors"), EMBEDDING)
    save_file({"a": torch.zeros(2, 2), "b": torch.ones(2, 2)}, tmp_path / "a.safetensors")
    with pytest.raises(UnreadableFile, match="name it t5_text_embeddings"):
        read_embedding(tmp_path / "a.safetensors")


@pytest.mark.parametrize("name", ["b.pickle", "b.npy", "b.safetensors"])
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_gives_an_embedding_or_a_reason(folder, name):
    (folder / "b.pickle").write_bytes(pickle.dumps([EMBEDDING]))
    np.save(folder / "b.npy", EMBEDDING)
    save_file({"a": torch.tensor(EMBEDDING)}, folder / "b.safetensors")
    path = folder / name
    assert np.array_equal(read_embedding(path), EMBEDDING)
    data = path.read_bytes()

    @settings(max_examples=100)
    @given(st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), max_size=3), st.sampled_from([1, 1, 0.5]))
    def check(edits, keep):
        path.write_bytes(damage(data, edits, keep))
        try:
            embedding = read_embedding(path)
        except UnreadableFile as error:
            assert "\n" not in str(error)
        else:
            assert embedding.ndim == 2
            assert np.isfinite(embedding).all()

    check()
