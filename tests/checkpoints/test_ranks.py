import os
import sys
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from lightning_cosmos.checkpoints.ranks import host_group
from lightning_cosmos.errors import RunError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
TRAINER = SimpleNamespace(world_size=2, global_rank=0)


@pytest.fixture(autouse=True)
def _process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("nccl", ["lo", "=lo", "lo,eth7"])
def test_gloo_takes_the_interface_that_nccl_was_given(nccl, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", nccl)
    dist.barrier(host_group(TRAINER))
    assert os.environ["GLOO_SOCKET_IFNAME"] == "lo"


def test_gloos_own_setting_wins_and_its_failure_names_it(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    with pytest.raises(RunError, match=r"absent0.*Set GLOO_SOCKET_IFNAME"):
        host_group(TRAINER)
