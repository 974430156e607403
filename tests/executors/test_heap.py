"""The thresholds of `malloc` are changed in Dask's own worker processes, and in no other."""

import platform

import pytest
from distributed import Client, LocalCluster

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has mallopt")
OPTIONS = dict(
    n_workers=1, host="127.0.0.1", dashboard_address=None, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}
)


def test_only_a_worker_process_calls_mallopt(monkeypatch):
    def count_calls():
        from unittest import mock

        from metatensor.executors import heap

        with mock.patch.object(heap, "ctypes") as ctypes, heap.freed_memory_kept():
            return ctypes.CDLL.return_value.mallopt.call_count

    # As after any cluster with processes, whose nanny sets this in the user's process too.
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")
    monkeypatch.delenv("MALLOC_MMAP_THRESHOLD_", raising=False)
    for has_processes, expected in (False, 0), (True, 2):
        with LocalCluster(processes=has_processes, protocol="tcp", **OPTIONS) as cluster, Client(cluster) as client:
            assert client.submit(count_calls).result() == expected
            assert count_calls() == 0
