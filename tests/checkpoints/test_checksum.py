import random
import zlib

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from lightning_cosmos.checkpoints import checksum


@given(size=st.integers(0, 5000), share=st.integers(1, 3000), block=st.integers(1, 700))
@example(size=0, share=1, block=1)
@example(size=4096, share=512, block=256)
def test_threads_find_zlibs_checksum(tmp_path_factory, size, share, block):
    (path := tmp_path_factory.mktemp("checksum") / "a").write_bytes(content := random.Random(size).randbytes(size))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checksum, "_SMALLEST_SHARE", share)
        patch.setattr(checksum, "_BLOCK", block)
        assert checksum.crc_of_file(str(path), lambda: None) == zlib.crc32(content)


def test_an_error_in_a_thread_reaches_the_caller(tmp_path, monkeypatch):
    def cancel():
        raise TimeoutError

    (tmp_path / "a").write_bytes(bytes(100))
    monkeypatch.setattr(checksum, "_SMALLEST_SHARE", 10)
    with pytest.raises(TimeoutError):
        checksum.crc_of_file(str(tmp_path / "a"), cancel)
