"""The benchmarks' models with experts and with small weights."""

import json

import pytest

from stepgraph.engine.loading.architecture import read_architecture
from stepgraph.runtime.cuda.device import get_device
from stepgraph.tools.bench.suites.models import CONFIGS, random_weights

from support.commands import output


@pytest.mark.slow
def test_the_floor_grows_with_the_experts_that_are_chosen(tmp_path, monkeypatch):
    monkeypatch.setattr("stepgraph.tools.bench.suites.model.read_bandwidth", lambda _: 1e6)
    loads = "--load", "1x16", "--load", "16x1", "--no-baseline", "--json", tmp_path / "a"
    output("bench", "model", "--model", "tiny-experts", "--device", "cpu", *loads)
    found = {
        x["name"]: x["value"] for x in json.loads((tmp_path / "a").read_text())["measurements"]
    }
    more = found["tiny-experts 16x1: floor"] - found["tiny-experts 1x16: floor"]
    expert = 3 * 256 * 128 * 17 / 32
    assert 4 < more / expert < 9  # two layers, each with four more to choose


@pytest.mark.parametrize("name", ["8b-fp8", "8b-int4", "gpt-oss-20b"])
def test_random_small_weights_keep_the_variance(name):
    sizes = {"hidden_size": 256, "intermediate_size": 64, "vocab_size": 8, "head_dim": 8}
    model = read_architecture(CONFIGS[name] | sizes | {"num_hidden_layers": 1, "layer_types": None})
    matrix = random_weights(model, get_device("cpu")).layers[0].gate_up
    arrays = (x.numpy().reshape(-1, *x.shape[-2:])[0] for x in (matrix.values, matrix.scales))
    weights = 16 * matrix.encoding.widened(*arrays)
    assert 0.7 < weights.std() < 1.42
    assert abs(weights.mean()) < 0.04
