"""The ops keep the dispatcher's rules, and refuse bad arguments by naming the cause."""

import math
import re

import pytest
import torch

import wrapq

ops = torch.ops.wrapq

X = torch.randn(4, 10, generator=torch.Generator().manual_seed(0))
ONE = torch.tensor(1.0)
CODES = X.clamp(-2, 1).to(torch.int8)


def counts(size=1 << 16, **options):
    return torch.zeros(size, **{"dtype": torch.int64} | options)


def learned(tensor):
    return tensor.clone().requires_grad_()


def scales(*shape):
    return torch.linspace(0.1, 0.3, math.prod(shape)).reshape(shape)


SAMPLES = {
    "fake_quantize": [
        (learned(X), "uint8", learned(scales(4)), torch.tensor([3, 0, 128, 255]), 0),
        (learned(X.half().T), "int4", scales(10, 2), None, None, 3),
    ],
    "fake_quantize_backward": [
        (X, X, "int4", scales(4, 3), None, None, 4),
        (X.T, X.T, "fp8_e4m3", ONE, None, None, 0, False),
    ],
    "quantize": [(X.T, "int4", scales(10, 2), None, None, 3), (X[:, ::2], "int16", ONE)],
    "dequantize": [(CODES.T, "int4", scales(4), None, 1, 0, torch.bfloat16)],
    "min_max": [(X,), (X.T, "channel", 1), (X.T.half(), "group", 0, 3)],
    "histogram": [(X.T, counts())],
    "pack": [(CODES[:3, :3], 2)],
    "unpack": [(torch.arange(5, dtype=torch.uint8), 4, True, [3, 3])],
}


@pytest.mark.parametrize(("name", "arguments"), [(name, each) for name in SAMPLES for each in SAMPLES[name]])
def test_opcheck(name, arguments):
    assert set(torch.library.opcheck(getattr(ops, name).default, arguments).values()) == {"SUCCESS"}


def test_only_fake_quantize_has_a_gradient():
    x, scale = learned(X), learned(ONE)
    assert ops.fake_quantize(x, "int8", ONE).requires_grad
    assert ops.fake_quantize(X, "int8", scale).requires_grad
    constants = ops.quantize(x, "fp8", scale), ops.dequantize(CODES, "int8", scale), *ops.min_max(x)
    assert not any(tensor.requires_grad for tensor in constants)


REFUSALS = [
    *(
        (wrapq.fake_quantize, (X, name, ONE), f"there is no format '{name}'")
        for name in ("int1", "int17", "uint", "int08", "int8 ", "e4m3", "")
    ),
    (wrapq.fake_quantize, (X.double(), "int8", ONE), "x must be float32, float16 or bfloat16, not float64"),
    (wrapq.quantize_tensor, (CODES, "int8", ONE), "quantize_tensor: x must be float32"),
    (wrapq.fake_quantize, (X, "int8", torch.tensor(1)), "scales must be floats, not int64"),
    *(
        (wrapq.fake_quantize, (X, "int8", torch.tensor([1, 1, bad, 1.0]), None, 0), f"scale 2 is {bad}")
        for bad in (0, math.inf, math.nan)
    ),
    (wrapq.fake_quantize, (X, "int8", scales(4)), "Pass `axis`"),
    (wrapq.fake_quantize, (X, "int8", scales(5), None, 0), "Axis 0 needs 4 scales"),
    (wrapq.fake_quantize, (X, "int8", scales(4), None, 2), "has no axis 2"),
    (wrapq.fake_quantize, (X, "int8", scales(4, 3)), "shape [4, 3] does not fit a tensor of shape [4, 10]"),
    (wrapq.fake_quantize, (X, "int8", scales(1, 4, 10)), "no more axes than the tensor has"),
    (wrapq.fake_quantize, (X, "int8", scales(4, 2), None, None, 4), "Groups of 4 need 3 scales"),
    (wrapq.fake_quantize, (X, "int8", scales(2, 10), None, 0, 2), "groups run along the last axis"),
    (wrapq.fake_quantize, (X, "int8", ONE, None, None, -1), "group_size cannot be -1"),
    (wrapq.fake_quantize, (X, "int8", ONE, ONE), "zero points must be integers, not float32"),
    (wrapq.fake_quantize, (X, "int8", scales(10), CODES[0, :4]), "shape [4], but the scale [10]"),
    (wrapq.fake_quantize, (X, "int4", ONE, torch.tensor(8)), "from -8 to 7, but zero point 0 is 8"),
    (wrapq.fake_quantize, (X, "uint8", ONE, torch.tensor(1 << 32)), "zero points of uint8 lie from 0 to 255"),
    (wrapq.fake_quantize, (X, "fp8", ONE, torch.tensor(1)), "zero points of fp8_e4m3 lie from 0 to 0"),
    (wrapq.dequantize_tensor, (CODES, "uint8", ONE), "the codes of uint8 are uint8, not int8"),
    (wrapq.dequantize_tensor, (CODES, "int8", ONE, None, None, 0, torch.int32), "dtype must be float32"),
    (wrapq.min_max, (CODES,), "min_max: x must be float32"),
    (wrapq.min_max, (X, "row"), "'row'"),
    (wrapq.min_max, (X, "channel", -3), "has no axis -3"),
    (wrapq.min_max, (ONE, "token"), "a tensor with 0 axes"),
    (wrapq.min_max, (X, "group"), "groups cannot have 0 elements"),
    (wrapq.histogram, (CODES, counts()), "histogram: x must be float32"),
    (wrapq.histogram, (X, counts(2048)), "65536 bins, not int64 with 1 axes and 2048 elements"),
    (wrapq.histogram, (X, counts(dtype=torch.int32)), "not int32"),
    (wrapq.histogram, (X, counts(1 << 17)[::2]), "contiguous"),
    (wrapq.histogram, (X, counts(device="meta")), "x is on cpu, but counts on meta"),
    (wrapq.pack_codes, (CODES, 3), "codes of 3 bits cannot be packed"),
    (wrapq.pack_codes, (X, 4), "codes must be int8 or uint8, not float32"),
    (wrapq.pack_codes, (CODES + 1, 2), "from -1 to 2, which int2 cannot hold"),
    (wrapq.unpack_codes, (CODES, 4, True, (80,)), "packed codes are uint8, not int8"),
    (wrapq.unpack_codes, (CODES.byte(), 4, True, (9, 9)), "40 bytes are not the 4-bit codes of shape [9, 9]"),
    (wrapq.unpack_codes, (CODES.byte(), 4, True, (-8, -10)), "shape [-8, -10]"),
]


@pytest.mark.parametrize(("function", "arguments", "cause"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_bad_arguments_are_refused(function, arguments, cause):
    with pytest.raises(wrapq.Error, match=re.escape(cause)):
        function(*arguments)


def test_torch_ops_refuse_in_the_same_words():
    with pytest.raises((RuntimeError, wrapq.Error), match="fake_quantize: there is no format 'int1'"):
        ops.fake_quantize(X, "int1", ONE)
