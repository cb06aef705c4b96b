"""Test that training raises an error that states the memory limit, before it exceeds that limit."""

from types import SimpleNamespace

import pytest

import bayesctr
from bayesctr_common.distributed.communicator import Communicator
from bayesctr_trainer.data import memory_budget


def test_memory_budget_divides_container_limit_among_processes(monkeypatch):
    # A 4 GB container limit leaves 0.01 GB for each of 400 processes. The host's available
    # memory is set so high that the container limit applies.
    monkeypatch.setattr(memory_budget, "_read_container_limits", lambda: [4e9])
    monkeypatch.setattr(Communicator, "host_process_count", 400)
    monkeypatch.setattr(
        memory_budget.psutil, "virtual_memory", lambda: SimpleNamespace(available=1e15)
    )
    budget = memory_budget.MemoryBudget(Communicator(), limit_gb=None)
    # The test process already uses more than 0.01 GB, so even one row exceeds the limit.
    with pytest.raises(ValueError, match=r"the limit is 0\.01 GB"):
        budget.check_loading(row_count=1, buffer_bytes=0)


def test_train_fails_while_loading_when_rows_exceed_memory_limit(click_log):
    with pytest.raises(ValueError, match=r"needs .* GB of memory for the first 5,000 rows.*spark"):
        bayesctr.train(click_log, memory_gb=0.05, progress=False)
