"""The sampling kernel against the exact distribution."""

import numpy as np
import pytest

import stepgraph as sg
from stepgraph.kernels.model.launch import (
    ALTERNATIVE,
    MAX_ALTERNATIVES,
    SAMPLING_PARAMS,
    sample_launch,
)
from stepgraph.tools.measure.timing import enqueue

HISTORY = 64


class Sampler:
    """Rows that all have the same logits. Unless told otherwise, each has a seed of its own."""

    def __init__(self, device, logits, rows, **sampling):
        padded = np.full((rows, -(-len(logits) // 4) * 4), -np.inf, np.float32)
        padded[:, : len(logits)] = logits
        params = np.zeros(rows, SAMPLING_PARAMS)
        usual = {"seed": np.arange(rows), "top_p": 1, "last_length": 10**9, "stop_tokens": -1}
        for name, value in (usual | sampling).items():
            params[name] = value
        self.history = sg.zeros((HISTORY, rows), "int32", device)
        self.logprobs = sg.zeros((HISTORY, rows), "float32", device)
        self.alternatives = sg.zeros((HISTORY, rows, 2 * MAX_ALTERNATIVES), "int32", device)
        self.tokens, self.lengths, self.made = sg.zeros((3, rows), "int32", device)
        self.countdown, self.ended = sg.asarray(np.array([[2], [0]], np.int32), device)
        self.launch = sample_launch(
            sg.asarray(padded, device),
            self.history,
            sampling=sg.asarray(params.view(np.uint8), device),
            lengths=self.lengths,
            tokens=self.tokens,
            made=self.made,
            logprobs=self.logprobs,
            alternatives=self.alternatives,
            countdown=self.countdown,
            ended=self.ended,
        )

    def step(self, lengths):
        self.lengths.copy_from(np.broadcast_to(np.int32(lengths), self.lengths.shape))
        enqueue(self.launch)
        return self.tokens.numpy()


def exact(logits, temperature, top_k=0, top_p=1):
    """Temperature, then top-k, then top-p over what is left, for logits without ties."""
    order = np.argsort(-logits)[: top_k or None]
    weights = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature)
    before = (weights.cumsum() - weights) / weights.sum()
    probabilities = np.zeros(len(logits))
    probabilities[order] = weights * (before < top_p)
    return probabilities / probabilities.sum()


def chi_squared_deviations(tokens, probabilities):
    """By Wilson and Hilferty's cube root, over runs of likely tokens that expect 20 draws each."""
    order = np.argsort(-probabilities)[: np.count_nonzero(probabilities)]
    expected = len(tokens) * probabilities[order]
    runs = (expected.cumsum() - expected) // 20
    _, bins = np.unique(np.minimum(runs, len(tokens) // 20 - 2), return_inverse=True)
    expected = np.bincount(bins, expected)
    counts = np.bincount(bins, np.bincount(tokens, minlength=len(probabilities))[order])
    freedom = len(expected) - 1
    ratio = ((counts - expected) ** 2 / expected).sum() / freedom
    return (ratio ** (1 / 3) - 1 + 2 / (9 * freedom)) / np.sqrt(2 / (9 * freedom))


@pytest.mark.slow
@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 1.0},
        {"temperature": 3.0, "top_k": 40},
        {"temperature": 0.7, "top_p": 0.9},
        {"temperature": 1.5, "top_k": 300, "top_p": 0.6},
        {"temperature": 2.0, "top_p": 0.5},
    ],
    ids=str,
)
def test_frequencies_pass_a_chi_squared_test(device, sampling):
    vocabulary, rows, steps = (5003, 64, 40) if device == "cpu" else (70001, 256, 400)
    logits = 3 * np.random.default_rng(1).standard_normal(vocabulary, np.float32)
    sampler = Sampler(device, logits, rows, **sampling)
    tokens = np.concatenate([sampler.step(1 + step) for step in range(steps)])
    probabilities = exact(logits, **sampling)
    assert probabilities[tokens].min() > 0
    assert chi_squared_deviations(tokens, probabilities) < 3.1  # p = 0.001
    wrong = exact(logits, **sampling | {"temperature": 0.7 * sampling["temperature"]})
    assert chi_squared_deviations(tokens, 0.99 * wrong + 0.01 * probabilities) > 3.1


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("sampling", "kept"),
    [
        ({"temperature": 0}, {7}),
        ({"temperature": 1e-6}, {7, 40000}),
        ({"temperature": 1e6, "top_k": 1}, {7, 40000}),
        ({"temperature": 1, "top_k": 3}, {7, 40000, 3}),
        ({"temperature": 1, "top_k": 4}, {7, 40000, 3, 40002}),
        ({"temperature": 1, "top_k": 1000}, {7, 40000, 3, 40002}),
        ({"temperature": 1, "top_p": 1e-9}, {7, 40000}),
        ({"temperature": 1, "top_p": 0.7}, {7, 40000, 3}),
        ({"temperature": 1, "min_p": 1}, {7, 40000}),
        ({"temperature": 1, "min_p": 0.7}, {7, 40000, 3}),
        ({"temperature": 0.5, "min_p": 0.7}, {7, 40000}),
        ({"temperature": 1, "min_p": 0.7, "top_p": 0.7}, {7, 40000}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_exactly_these_tokens_are_drawn(device, sampling, kept):
    logits = np.full(40003, -np.inf, np.float32)
    logits[[7, 40000, 3, 40002, 100, 200]] = 0, 0, -0.25, -0.5, -90, np.nan
    assert set(Sampler(device, logits, 64, **sampling).step(5)) == kept


def test_a_draw_depends_on_the_seed_and_the_position_alone(device):
    sampler = Sampler(device, np.zeros(50000), 4, temperature=1, seed=[-5, 9, -5, -5])
    first, other_seed, same, other_position = sampler.step([3, 3, 3, 4])
    assert first == same
    assert len({first, other_seed, other_position}) == 3


@pytest.mark.gpu
def test_the_gpu_draws_what_the_cpu_draws():
    logits = 2 * np.random.default_rng(2).standard_normal(128256, np.float32)
    sampling = {"temperature": 0.9, "top_k": [0, 50] * 16, "top_p": [1, 1, 0.8, 0.8] * 8}
    cpu, gpu = (Sampler(each, logits, 32, **sampling).step(11) for each in ("cpu", "cuda"))
    np.testing.assert_array_equal(gpu, cpu)


def test_stop_tokens_and_the_last_length_retire_a_row(device):
    stops = np.full((4, 32), -1)
    stops[1, 31] = 2
    sampler = Sampler(device, [0, 1, 5], 4, stop_tokens=stops, last_length=70)
    assert sampler.step([69, 0, 69, 0]).tolist() == [2, 0, 2, 0]
    assert sampler.ended.numpy() == 0
    assert sampler.step([69, 9, 70, 0]).tolist() == [2, 2, 2, 0]
    assert sampler.lengths.numpy().tolist() == [69, 0, 0, 0]
    assert sampler.ended.numpy() == 1
    assert sampler.history.numpy()[69 - HISTORY : 72 - HISTORY, 2].tolist() == [2, 2, 0]
    assert sampler.made.numpy().tolist() == [70 - HISTORY, 10, 71 - HISTORY, 0]


def test_the_run_ends_once_enough_rows_have(device):
    sampler = Sampler(device, [0, 1, 5], 2, last_length=[3, 4])
    sampler.step([3, 3])
    assert sampler.ended.numpy() == 0
    sampler.step([0, 4])
    assert sampler.ended.numpy() == 1


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits.astype(np.float64))


@pytest.mark.sanitize
def test_log_probabilities_come_before_temperature_and_cuts(device):
    logits = 3 * np.random.default_rng(3).standard_normal(40003, np.float32)
    logits[[5, 6, 4101, 39000]] = 20  # ties, three of them in one thread's buckets
    sampling = {"temperature": 9, "top_k": 30, "scored": 1, "forced": [0, 0, 1]}
    sampler = Sampler(device, logits, 3, alternatives=[20, 3, 0], first_length=7, **sampling)
    sampler.tokens.fill(40002)
    tokens, expected = sampler.step(9), log_softmax(logits)
    assert tokens[2] == 40002
    np.testing.assert_allclose(sampler.logprobs.numpy()[2], expected[tokens], atol=1e-5)
    ranked, order = (
        sampler.alternatives.numpy().view(ALTERNATIVE)[2],
        np.argsort(-logits, stable=True),
    )
    assert ranked["token"][0].tolist() == order[:20].tolist()
    assert ranked["token"][1, :4].tolist() == [5, 6, 4101, 0]
    np.testing.assert_allclose(ranked["logprob"][0], expected[order[:20]], atol=1e-5)


def test_alternatives_end_with_the_finite_logits(device):
    sampler = Sampler(device, [1, -np.inf, 2, np.nan], 1, scored=1, alternatives=4)
    sampler.step(1)
    assert sampler.alternatives.numpy().view(ALTERNATIVE)["token"][1, 0, :4].tolist() == [
        2,
        0,
        -1,
        -1,
    ]


@pytest.mark.sanitize
@pytest.mark.parametrize("shift", [0, -20])
def test_penalties_count_the_prompt_and_each_new_token(device, shift):
    logits = np.random.default_rng(4).standard_normal(5000, np.float32) + shift
    in_prompt, replied = np.arange(5000) % 2 == 0, np.zeros(5000)
    counts = sg.asarray(np.array([in_prompt, in_prompt], np.int32), device)
    penalties = {"repetition_penalty": 1.01, "presence_penalty": 0.3, "frequency_penalty": 0.2}
    sampler = Sampler(device, logits, 1, counts=counts.pointer, scored=1, **penalties)
    for length in range(1, 13):
        weakened = np.where(logits > 0, logits / 1.01, logits * 1.01)
        expected = np.where(in_prompt | (replied > 0), weakened, logits)
        best = (expected - 0.2 * replied - 0.3 * (replied > 0)).argmax()
        assert sampler.step(length) == best
        assert sampler.logprobs.numpy()[length] == pytest.approx(
            log_softmax(logits)[best], abs=1e-5
        )
        replied[best] += 1
    assert 1 < replied.max() < 12


@pytest.mark.parametrize("logits", [[np.nan] * 9, [0, np.inf]])
def test_logits_that_are_not_finite_retire_the_row(device, logits):
    sampler = Sampler(device, logits, 1, temperature=1)
    assert sampler.step(3) == -1
    assert sampler.lengths.numpy() == 0
