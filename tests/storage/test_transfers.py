"""Parts, retries and time limits."""

import os
import random
import time

import boto3
import pytest

from lightning_cosmos import storage
from lightning_cosmos.errors import RunError
from lightning_cosmos.storage import parts
from tests.storage.stores import unreliable_store

PART = 10_000


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", PART)
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", PART)


def write_unevenly(url, content, **options):
    chance, start = random.Random(0), 0
    with storage.open_atomic(url, **options) as file:
        while start < len(content):
            start += file.write(content[start : start + chance.choice([1, 700, 3 * PART])])


def as_boto_reads_it(url):
    bucket, key = url.removeprefix("s3://").split("/", 1)
    return boto3.client("s3").get_object(Bucket=bucket, Key=key)["Body"].read()


@pytest.mark.parametrize("size", [0, 1, PART, PART + 1, 3 * PART, 5 * PART - 1])
def test_any_size_arrives_whole_in_equal_parts(bucket, size):
    content = os.urandom(size)
    with unreliable_store() as store:
        write_unevenly(f"{bucket}/a", content)
    whole, rest = divmod(size, PART) if size > PART else (0, 0)
    assert sorted(store.parts, reverse=True) == [PART] * whole + [rest] * bool(rest)
    assert as_boto_reads_it(f"{bucket}/a") == b"".join(storage.read_blocks(f"{bucket}/a")) == content


def test_a_huge_file_gets_larger_parts(bucket):
    with unreliable_store() as store:
        write_unevenly(f"{bucket}/a", bytes(9 * PART), expected_bytes=20_000 * PART)
    assert sorted(store.parts) == [PART, 4 * PART, 4 * PART]


@pytest.mark.parametrize("quick_seconds, most", [(60, 6), (0, 4)])
def test_a_bounded_number_of_parts_move_at_once_and_fewer_on_a_slow_link(bucket, monkeypatch, quick_seconds, most):
    monkeypatch.setattr(parts, "MOST_AT_ONCE", 6)
    monkeypatch.setattr(parts, "_QUICK_SECONDS", quick_seconds)
    content = os.urandom(12 * PART)
    with unreliable_store() as store:
        store.delay = 0.3
        write_unevenly(f"{bucket}/a", content)
        up, store.at_once = store.at_once, 0
        assert b"".join(storage.read_blocks(f"{bucket}/a")) == content
    assert most - 2 < up <= most and most - 2 < store.at_once <= most


def test_a_failed_request_is_repeated_and_not_the_whole_file(bucket):
    content = os.urandom(30 * PART)
    with unreliable_store() as store:
        store.mode = "flaky"
        write_unevenly(f"{bucket}/a", content)
        assert b"".join(storage.read_blocks(f"{bucket}/a")) == content
    assert store.failed >= 3 and store.parts == [PART] * 30


def test_a_failed_upload_leaves_the_old_file_and_no_parts(bucket):
    storage.write_bytes(f"{bucket}/a", b"old")
    with unreliable_store() as store, pytest.raises(PermissionError):
        store.mode, store.only = "deny", "partNumber=3"
        write_unevenly(f"{bucket}/a", bytes(4 * PART))
    assert as_boto_reads_it(f"{bucket}/a") == b"old"
    assert "Uploads" not in boto3.client("s3").list_multipart_uploads(Bucket=bucket.removeprefix("s3://"))


def test_a_file_that_is_replaced_during_its_download_is_not_mixed(bucket):
    storage.write_bytes(f"{bucket}/a", b"a" * 6 * PART)
    blocks = storage.read_blocks(f"{bucket}/a")
    next(blocks)
    storage.write_bytes(f"{bucket}/a", b"b" * 6 * PART)
    with pytest.raises(OSError, match="replaced while"):
        list(blocks)


def failing_after(*attempts):
    """A job whose attempts each move some blocks, taking some seconds, and fail. The one after those succeeds."""
    left = list(attempts)

    def job(progress):
        if not left:
            return "done"
        blocks, seconds = left.pop(0)
        for _ in range(blocks):
            time.sleep(seconds / blocks)
            progress()
        raise OSError("a fault")

    return job


@pytest.mark.parametrize("blocks", [5, 50])
def test_brief_faults_further_apart_than_the_timeout_are_survived(blocks):
    assert storage.persist(failing_after((blocks, 0), (20, 1.2)), timeout=1) == "done"


@pytest.mark.parametrize("blocks", [0, 5])
def test_a_job_that_never_gets_further_is_given_up(blocks):
    with pytest.raises(RunError, match="a fault"):
        storage.persist(failing_after(*[(blocks, 0)] * 8), timeout=0.6)
