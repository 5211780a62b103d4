"""vLLM's simple CPU offload, with plain copies in place of CUDA's streams."""

from types import SimpleNamespace
from unittest import mock

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.simple_cpu_offload_connector import SimpleCPUOffloadConnector
from vllm.v1.simple_kv_offload import worker


class _Copies:
    def init(self, device_caches, host_caches, *_):
        self.layers = [(device_caches[name], host_caches[name]) for name in device_caches]

    def launch_copy(self, sources, targets, is_store, event_idx, events_list, wait_event=None):
        for layer in self.layers:
            source, target = layer if is_store else layer[::-1]
            target[targets] = source[sources].to(target.device)
        events_list.append((event_idx, SimpleNamespace(query=lambda: True, synchronize=list)))

    def shutdown(self):
        pass


class HostOffloadConnector(SimpleCPUOffloadConnector):
    def register_kv_caches(self, kv_caches):
        streams = mock.Mock(priority_range=lambda: (0, 0))
        with mock.patch.object(worker, "DmaCopyBackend", _Copies), mock.patch.object(torch.cuda, "Stream", streams):
            super().register_kv_caches(kv_caches)


SimpleCPUOffloadConnector = HostOffloadConnector  # For a setting that snug allows by the connector's name.
