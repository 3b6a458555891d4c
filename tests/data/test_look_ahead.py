import multiprocessing.resource_sharer
import os
import signal

import pytest
import torch

from lightning_cosmos.data.look_ahead import LookAheadLoader
from lightning_cosmos.errors import RunError


def die_when_asked_for_a_tensor(worker):
    multiprocessing.resource_sharer.reduction.send_handle = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def test_a_worker_that_dies_while_it_hands_a_batch_over():
    loader = LookAheadLoader(torch.zeros(4), num_workers=1, worker_init_fn=die_when_asked_for_a_tensor)
    with pytest.raises(RunError, match="worker has died.*lower --data.num_workers"):
        list(loader)


def lose_the_store(samples):
    raise ConnectionResetError("the store hung up")


def test_a_live_workers_error_is_no_death():
    with pytest.raises(ConnectionResetError, match="the store hung up"):
        list(LookAheadLoader(torch.zeros(4), num_workers=1, collate_fn=lose_the_store))
