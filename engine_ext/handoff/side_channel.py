"""What a prefill pool answers on vLLM's side channel, and how a decode pool asks it for its fit.

vLLM's question names a pipeline rank and a tensor parallel rank. snug's has `_FIT` and a digest in their place.
"""

import math
from time import monotonic

import msgspec
import safetensors.torch
import zmq
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import GET_META_MSG
from vllm.utils.network_utils import make_zmq_path, zmq_socket_ctx

from quant_methods.offline.calibration.file import LayerCalibration, layers_of

_FIT = "fit"
_TIMEOUT_MS = 5000  # As vLLM's own question has.


class HandshakeReplies(dict):
    """vLLM enters the reply for each rank, and its thread looks every question up here."""

    def __init__(self, fit_digest: str, fit_bytes: bytes) -> None:
        super().__init__()
        self._fit_digest = fit_digest
        self._fit_bytes = fit_bytes
        self.last_asked = -math.inf

    def __getitem__(self, question: tuple[object, object]) -> bytes:
        self.last_asked = monotonic()
        return super().__getitem__(question)

    def __missing__(self, question: tuple[object, object]) -> bytes:
        """A question may name a rank that is not here, and a KeyError would end the thread."""
        subject, askers_digest = question
        if subject == _FIT and askers_digest != self._fit_digest:
            return self._fit_bytes
        return b""


def ask_for_fit(host: str, port: int, own_digest: str) -> dict[int, LayerCalibration] | None:
    """The prefill pool's fit, or None if it is the same as the asker's."""
    with zmq_socket_ctx(make_zmq_path("tcp", host, port), zmq.REQ, bind=False) as socket:
        socket.setsockopt(zmq.RCVTIMEO, _TIMEOUT_MS)
        socket.send(msgspec.msgpack.encode((GET_META_MSG, _FIT, own_digest)))
        fit_bytes, _clock = socket.recv_multipart()
    if not fit_bytes:
        return None
    return layers_of(safetensors.torch.load(fit_bytes))
