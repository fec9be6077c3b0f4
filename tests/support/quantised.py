"""Quantised checkpoints, written as each library does, beside the weights that they stand for."""

import shutil

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

from support.checkpoints import edit, save_random

# A depth ends inside a group of 128, and features inside a block.
SIZES = {"hidden_size": 160, "intermediate_size": 224}
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _words(numbers, order=range(8)):
    """Eight of the last axis in each int32. Nibble i holds the one at order[i]."""
    eights = numbers.astype(np.uint32).reshape(len(numbers), -1, 8)
    return sum(eights[..., own] << 4 * i for i, own in enumerate(order)).view(np.int32)


def _by_block(values, shape, block):
    return values[np.ix_(*(np.arange(n) // each for n, each in zip(shape, block, strict=True)))]


def _scales(rng, shape, block, usual, dtype):
    counts = [-(-n // each) for n, each in zip(shape, block, strict=True)]
    scales = (usual * shape[1] ** -0.5 * rng.uniform(0.5, 1.5, counts)).astype(dtype)
    return scales, _by_block(scales.astype(np.float64), shape, block)


def fp8(name, block, scale_shape=None):
    def write(rng, shape):
        scales, each = _scales(rng, shape, block, 1 / 64, np.float32)
        values = rng.normal(0, 64, shape).clip(-448, 448).astype(float8_e4m3fn)
        scales = scales if scale_shape is None else scales.reshape(scale_shape)
        stored = {".weight": values, name: scales, ".input_scale": np.ones(1, np.float32)}
        return stored, values.astype(np.float64) * each

    return write


def int4(layout, group, symmetric=False):
    def write(rng, shape):
        scales, each = _scales(rng, shape, (1, group), 1 / 6, np.float16)
        numbers = rng.integers(0, 16, shape)
        zeros = np.full(scales.shape, 8) if symmetric else rng.integers(5, 11, scales.shape)
        if layout == "awq":
            order = 0, 2, 4, 6, 1, 3, 5, 7
            stored = {
                ".qweight": _words(numbers.T, order),
                ".qzeros": _words(zeros.T, order),
                ".scales": scales.T,
            }
        elif layout == "packed":
            stored = {
                ".weight_packed": _words(numbers),
                ".weight_scale": scales,
                ".weight_shape": np.array(shape),
            }
            if not symmetric:
                stored[".weight_zero_point"] = _words(zeros.T).T
        else:
            stored = {
                ".qweight": _words(numbers).T,
                ".qzeros": _words(zeros.T - (layout == "gptq")),
                ".scales": scales.T,
                ".g_idx": np.arange(shape[1], dtype=np.int32) // group,
                ".bias": np.zeros(shape[0], np.float16),
            }
        return stored, (numbers - _by_block(zeros, shape, (1, group))) * each

    return write


def mxfp4(rng, shape):
    experts, depth, features = shape
    codes = rng.integers(0, 16, (experts, features, depth // 32, 32), np.uint8)
    scales = rng.integers(120, 124, codes.shape[:-1], np.uint8)
    exact = _E2M1[codes] * 2.0 ** (scales[..., None] - 127.0)
    stored = {"_blocks": codes[..., ::2] | codes[..., 1::2] << 4, "_scales": scales}
    return stored, exact.reshape(experts, features, depth).swapaxes(1, 2)


def compressed(stored, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": stored, "config_groups": groups}


_ALL = 1 << 20
_FLOAT8, _INT4 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 4}
SCHEMES = {  # a quantization_config, and what writes a matrix
    "fp8-tensor": ({"quant_method": "fp8"}, fp8(".weight_scale", (_ALL, _ALL), ())),
    "fp8-block": (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        fp8(".weight_scale_inv", (128, 128)),
    ),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, fp8(".weight_scale", (1, _ALL))),
    "compressed-tensor": (
        compressed("naive-quantized", **_FLOAT8, strategy="tensor"),
        fp8(".weight_scale", (_ALL, _ALL), 1),
    ),
    "compressed-channel": (
        compressed("float-quantized", **_FLOAT8, strategy="channel"),
        fp8(".weight_scale", (1, _ALL)),
    ),
    "compressed-block": (
        compressed("float-quantized", **_FLOAT8, strategy="block", block_structure=[32, 64]),
        fp8(".weight_scale", (32, 64)),
    ),
    "compressed-int4": (
        compressed("pack-quantized", **_INT4, strategy="group", group_size=32),
        int4("packed", 32, symmetric=True),
    ),
    "compressed-zeros": (
        compressed("pack-quantized", **_INT4, strategy="channel", symmetric=False),
        int4("packed", _ALL),
    ),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"},
        int4("awq", 128),
    ),
    "gptq": (
        {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False},
        int4("gptq", 128),
    ),
    "gptq-v2": (
        {"quant_method": "gptq", "group_size": 64, "checkpoint_format": "gptq_v2"},
        int4("gptq_v2", 64),
    ),
    "mxfp4": ({"quant_method": "mxfp4"}, mxfp4),
}


def is_projection(name, tensor):
    return (
        tensor.ndim > 1
        and "layers" in name
        and not name.endswith(("gate.weight", "router.weight", "bias"))
    )


def save(tensors, folder):
    dense = {name: np.array(each, order="C") for name, each in tensors.items()}
    pytest.importorskip("safetensors.numpy").save_file(
        dense, folder / "model.safetensors", {"format": "pt"}
    )


def _plain_pair(family, root, **changes):
    (folder := root / "small").mkdir()
    save_random(family, folder, **SIZES | changes)
    tensors = pytest.importorskip("safetensors.numpy").load_file(folder / "model.safetensors")
    return folder, shutil.copytree(folder, root / "reference"), tensors


def save_quantised(family, scheme, root, chosen=is_projection, **changes):
    """Two folders, and the first one's tensors. The second has its weights in float32."""
    (config, write), rng = SCHEMES[scheme], np.random.default_rng(0)
    folder, reference, tensors = _plain_pair(family, root, **changes)
    small = {}
    for name, tensor in sorted(tensors.items()):
        if not chosen(name, tensor) or (scheme == "mxfp4" and tensor.ndim < 3):
            small[name] = tensor
            continue
        stored, exact = write(rng, tensor.shape)
        small |= {name.removesuffix(".weight") + suffix: each for suffix, each in stored.items()}
        tensors[name] = exact.astype(np.float32)
    save(small, folder)
    save(tensors, reference)
    edit(folder / "config.json", quantization_config=config)
    return folder, reference, small


def save_for_rounding(family, root, torch):
    """A folder in bfloat16, and its weights after PyTorch has rounded them to FP8 by channel."""
    folder, reference, tensors = _plain_pair(family, root)
    for name, tensor in tensors.items():
        if is_projection(name, tensor):
            wide = torch.from_numpy(tensor.astype(np.float32))
            scales = wide.abs().amax(1, keepdim=True) / 448
            tensors[name] = ((wide / scales).to(torch.float8_e4m3fn).float() * scales).numpy()
    save(tensors, reference)
    return folder, reference
