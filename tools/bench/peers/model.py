"""A decode step as serving engines build it: a PyTorch graph of cuBLAS GEMMs with QKV and
gate/up fused, `torch.compile`'s element-wise kernels, and FlashInfer's attention.

It has our weights and KV cache in the usual order of features, so its logits must be ours.
"""

import importlib
from typing import Any

import numpy as np

import stepgraph as sg
from stepgraph.engine.loading.weights import ModelWeights
from stepgraph.kernels.grouped.formats import Matrix
from stepgraph.runtime.arrays.dtypes import HostArray
from stepgraph.tools.bench.peers.decode import Call, Peer, Tensors
from stepgraph.tools.bench.peers.runner import capture
from stepgraph.tools.measure.problem import Problem
from stepgraph.tools.measure.timing import Timing, settle, time_replays

torch: Any = importlib.import_module("torch")
torch._dynamo.config.recompile_limit = 64  # one compile for each model and batch
_compiled = torch.compile(dynamic=False)


def _add_rms_norm(update: Any, residual: Any, weight: Any, epsilon: float) -> Any:
    residual = residual + update
    return torch.nn.functional.rms_norm(residual, weight.shape, weight, epsilon), residual


def _rope_and_store(qkv: Any, cos_sin: Any, q: Any, keys: Any, values: Any, slots: Any) -> None:
    (cosine, sine), kv_heads = cos_sin, keys.shape[1]
    heads = qkv.unflatten(1, (-1, q.shape[2]))
    first, second = heads[:, :-kv_heads].chunk(2, 2)
    rotated = torch.cat([first * cosine - second * sine, second * cosine + first * sine], 2)
    q.copy_(rotated[:, :-kv_heads])
    keys[slots] = rotated[:, -kv_heads:]
    values[slots] = heads[:, -kv_heads:]


def _swiglu(gate_up: Any) -> Any:
    gate, up = gate_up.chunk(2, 1)
    return up * torch.nn.functional.silu(gate)


_normalise, _rotate, _gate = map(_compiled, (_add_rms_norm, _rope_and_store, _swiglu))


def _tensor(array: sg.Array | Matrix) -> Any:
    assert not isinstance(array, Matrix), "the baseline is for dense weights"
    return torch.from_dlpack(array).to(torch.bfloat16)


def _deinterleaved(features: Any, axis: int, size: int) -> Any:
    """In each run of `size` features, the even ones and then the odd ones."""
    pairs = features.unflatten(axis, (-1, size // 2, 2))
    return pairs.transpose(axis + 1, axis + 2).flatten(axis, axis + 2)


class Baseline:
    def __init__(self, weights: ModelWeights) -> None:
        self._model = model = weights.architecture
        self._embedding = _tensor(weights.embedding)
        self._norm_weight = _tensor(weights.final_norm_weight)
        self._layers = []
        for layer in weights.layers:
            qk, values = _tensor(layer.qkv).tensor_split([model.query_width + model.kv_width])
            qkv = torch.cat([_deinterleaved(qk, 0, model.head_dim), values])
            gate_up = _deinterleaved(_tensor(layer.gate_up), 0, 2 * model.intermediate_size)
            self._layers.append((qkv, _tensor(layer.output), gate_up, _tensor(layer.down)))

    def prepare(self, problem: Problem) -> None:
        """Reorders the problem's keys in place."""
        self._data = data = Tensors(problem)
        self._zeros = torch.zeros_like(self._embedding[: len(data.q)])
        for keys, _ in data.caches:
            keys.copy_(_deinterleaved(keys, 3, self._model.head_dim))
        positions, size = problem.lengths - 1, problem.case.page_size
        pages = problem.table[np.arange(len(positions)), positions // size]
        self._slots = data.integers(pages * size + positions % size).long().to(data.q.device)
        angles = torch.from_numpy(np.multiply.outer(positions, self._model.ropes[0].frequencies))[
            :, None
        ]
        self._cos_sin = tuple(each.to(data.q) for each in (angles.cos(), angles.sin()))

    def _step(self, attend: Call, tokens: Any) -> Any:
        data, constants = self._data, (self._norm_weight, self._model.epsilon)
        x, residual = self._embedding[tokens], self._zeros
        for index, (qkv, output, gate_up, down) in enumerate(self._layers):
            x, residual = _normalise(x, residual, *constants)
            cache = (each.flatten(0, 1) for each in data.caches[index])
            _rotate(x @ qkv.T, self._cos_sin, data.q, *cache, self._slots)
            attend(index)
            x, residual = _normalise(data.out[index].flatten(1) @ output.T, residual, *constants)
            x = _gate(x @ gate_up.T) @ down.T
        logits = _normalise(x, residual, *constants)[0] @ self._embedding.T
        tokens.copy_(logits.argmax(1))
        return logits

    def measure(self, peer: Peer) -> tuple[Timing, HostArray]:
        """A step's time, and the logits of the step in which row r has token r."""
        data, device = self._data, self._data.problem.device
        attend, tokens = peer.build(data), torch.arange(len(data.q), device=data.q.device)
        with torch.no_grad():
            logits = self._step(attend, tokens).float().cpu().numpy()
            graph, _ = capture(torch, lambda _: self._step(attend, tokens), 1)
        settle(graph.replay, device)
        return time_replays(graph.replay, device), logits
