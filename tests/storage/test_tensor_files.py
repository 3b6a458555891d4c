import zlib

import pytest
import safetensors.torch
import torch

from lightning_cosmos import storage
from lightning_cosmos.storage.tensor_files import (
    ChecksumError,
    checksum,
    from_bytes,
    read_tensors,
    to_bytes,
    write_tensors,
)

TENSORS = {
    "turned": torch.arange(6.0).view(2, 3).T,
    "half": torch.tensor([1.5, -2.0], dtype=torch.bfloat16),
    "scalar": torch.tensor(7),
    "empty": torch.zeros(0, 4),
}


def assert_same(tensors):
    torch.testing.assert_close(tensors, TENSORS, rtol=0, atol=0)


def test_other_programs_read_ours_and_we_read_theirs(tmp_path, bucket):
    write_tensors(TENSORS, ours := tmp_path / "new/ours.safetensors", {"note": "é"})
    assert_same(theirs := safetensors.torch.load_file(ours))
    assert read_tensors(ours)[1]["note"] == "é"
    assert list(ours.parent.iterdir()) == [ours]
    write_tensors(TENSORS, f"{bucket}/a.safetensors", {})
    assert_same(from_bytes(storage.read_bytes(f"{bucket}/a.safetensors"))[0])
    for metadata in (None, {**read_tensors(ours)[1], "trigger": "added by another program"}):
        safetensors.torch.save_file(theirs, file := tmp_path / "theirs.safetensors", metadata)
        assert_same(read_tensors(file)[0])
        assert_same(from_bytes(file.read_bytes())[0])


def test_no_flipped_bit_changes_what_is_read():
    data = to_bytes({name: tensor.contiguous() for name, tensor in TENSORS.items()}, {})
    for bit in range(8 * len(data)):
        damaged = bytearray(data)
        damaged[bit // 8] ^= 1 << bit % 8
        try:
            tensors, _ = from_bytes(bytes(damaged))
        except (ChecksumError, safetensors.SafetensorError):
            continue
        assert_same(tensors)


def test_a_mapped_file_is_verified(tmp_path):
    write_tensors(TENSORS, file := tmp_path / "a.safetensors", {})
    file.write_bytes(file.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(ChecksumError):
        read_tensors(file)


def test_the_checksum_is_the_one_that_stored_files_have():
    expected = zlib.crc32(b'["a", "torch.int16", 1, 2]\x01\x00\x02\x00')
    assert checksum({"a": torch.tensor([[1, 2]], dtype=torch.int16)}) == f"{expected:08x}"
