"""Hypothesis strategies and settings."""

import numpy as np
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

from support.arrays import FP8

PAGE_SIZES = [1, 2, 3, 8, 16, 24, 48, 64, 256, 544]


@st.composite
def fp8_scales(draw, kv_heads):
    """Powers of two, so that the bytes stored do not depend on how the division is done."""
    shape = draw(st.sampled_from([(kv_heads,), None, (), (1,)]))
    exponents = np.random.default_rng(draw(st.integers(0, 99))).integers(-8, 2, shape)
    return 2.0 ** int(exponents) if shape is None else np.array(2.0**exponents, np.float32)


def scales_for(variant):
    """The keywords for them, if its cache takes any."""
    names = ["k_scale", "v_scale"][: (variant.kv_dtype == FP8) * (2 - variant.latent)]
    return st.fixed_dictionaries({name: fp8_scales(variant.kv_heads) for name in names})


def drawing(examples, device):
    return settings(
        max_examples=examples,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink] if device == "cpu" else [Phase.generate],
        report_multiple_bugs=False,
    )
