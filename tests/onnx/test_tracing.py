"""The ops of a user's forward, traced in float and compared with torch."""

import pytest
import torch
import torch.nn.functional as F
from onnx_files import export
from torch import nn

import wrapq

GENERATOR = torch.Generator().manual_seed(0)
KERNEL = torch.randn(4, 4, 2, 3, generator=GENERATOR)
VECTOR = torch.rand(8, generator=GENERATOR) + 0.5
MASK = torch.rand(6, 6, generator=GENERATOR) > 0.4
MASK[2] = False


class Around(nn.Module):
    """Calls `function` on a wrapper's output, which is [batch, 4, 6, 8] here."""

    def __init__(self, function):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.layer = wrapq.QuantLinear(nn.Linear(8, 8))
        self.function = function

    def forward(self, x):
        return self.function(self.layer(x))


def sample(batch):
    return torch.randn(batch, 4, 6, 8, generator=torch.Generator().manual_seed(batch))


def in_place(x):
    y = x * 2
    y += x
    return y.relu_().mul_(3).add_(VECTOR, alpha=2)


def accumulate(x):
    total = torch.zeros_like(x)
    total += x
    return total


FUNCTIONS = {
    "arithmetic": lambda x: (
        (1 - x) * 2.5 / VECTOR + torch.sub(x, x.abs().sqrt(), alpha=3) - x**2 + 2 / x.exp()
    ),
    "functions": lambda x: x.sin() + x.cos() + x.erf() - (x.square() + 1).log() + (-x).exp().rsqrt(),
    "activations": lambda x: F.silu(x) + F.gelu(x) + F.gelu(x, approximate="tanh") + x.sigmoid() + x.tanh(),
    "bent": lambda x: (
        F.leaky_relu(x, 0.2) + F.relu6(9 * x) + F.hardtanh(x) + F.hardswish(x) + F.hardsigmoid(x)
    ),
    "clamp": lambda x: x.clamp(-0.2, 0.3) + x.clamp(min=0.1) + x.clamp(max=VECTOR) + x.maximum(x.minimum(-x)),
    "compare": lambda x: torch.where((x > 0) & ~(x >= VECTOR) | (x.long() != 0), x, 2.0),
    "masked_fill": lambda x: x.masked_fill((x < 0).logical_or(x <= -1), 7),
    "casts": lambda x: x.double().float().contiguous().clone().detach() + (x > 0).type_as(x) + (4 * x).int(),
    "dropout": lambda x: F.dropout(x, 0.5, training=False),
    "in_place": in_place,
    "accumulate": accumulate,
    "view": lambda x: x.view(x.size(0), -1).reshape(-1, 12),
    "flatten": lambda x: x.flatten(1, 2).unflatten(1, (3, -1)).flatten(0, 1).unflatten(-1, (2, 4)),
    "permute": lambda x: x.permute(0, -1, 1, 2).transpose(1, -2).mT,
    "squeeze": lambda x: x[:, :1, None].squeeze(1).squeeze(2).expand(-1, 3, -1, -1),
    "index": lambda x: x[:, -1, 1:5:2, :-3] + x.narrow(1, -2, 1)[:, 0, :2, 3:],
    "index_select": lambda x: x.index_select(2, torch.tensor([5, 0, 0])),
    "split": lambda x: torch.cat([*x.chunk(3, -1)[::-1], x.split([5, 3], 3)[1], x.split(3, -1)[2]], -1),
    "stack": lambda x: torch.stack(x.unbind(1)[::2], -1),
    "reduce": lambda x: x.sum((1, -1)) + x.mean(1, keepdim=True).amax((1, 3)) + x.cumsum(2).amin((1, 3)),
    "softmax": lambda x: x.softmax(1) + F.log_softmax(x, -1),
    "matmul": lambda x: x @ x.transpose(-1, -2),
    "pad": lambda x: F.pad(F.pad(x, (1, 2, 0, -1), value=3.0), (2, 1, 1, 0), mode="reflect"),
    "conv": lambda x: F.conv2d(F.conv2d(x, KERNEL, padding="same"), KERNEL, VECTOR[:4], stride=2),
    "conv_transpose": lambda x: F.conv_transpose2d(x, KERNEL, stride=2, output_padding=1),
    "max_pool": lambda x: F.max_pool2d(x, 3, 2, padding=1, ceil_mode=True),
    "avg_pool": lambda x: F.avg_pool2d(x, 3, 1, 1) + F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    "adaptive_pool": lambda x: F.adaptive_avg_pool2d(x, (3, 2)) + F.adaptive_avg_pool2d(x, 1),
    "batch_norm": lambda x: F.batch_norm(x, VECTOR[:4], VECTOR[4:], VECTOR[2:6]),
    "norms": lambda x: F.layer_norm(x, (6, 8)) + F.rms_norm(x, (8,), VECTOR) + F.rms_norm(x, (6, 8), eps=0.1),
    "attention": lambda x: F.scaled_dot_product_attention(x, x * 2, -x, is_causal=True),
    "masked_attention": lambda x: F.scaled_dot_product_attention(x, x, x, MASK, scale=0.3),
    "grouped_attention": lambda x: F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], enable_gqa=True),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_op_matches_torch_on_another_batch(name, sqnr, tmp_path):
    model = Around(FUNCTIONS[name])
    file = export(model, tmp_path, example=sample(2))
    for batch in (1, 5):
        assert sqnr(model(sample(batch)), file(input=sample(batch))["output"]) > 100


def into_constant(x):
    total = torch.ones(x.shape)
    total += x
    return total


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x.size(0),
        lambda x: x + torch.arange(x.size(0)).view(-1, 1, 1, 1),
        lambda x: x[: x.size(0) // 2],
        lambda x: x.view(2, 192),
        lambda x: x + torch.ones(2, 1, 1, 1),
        into_constant,
    ],
)
def test_graph_that_depends_on_the_batch_size_never_misleads(function, sqnr, tmp_path):
    model = Around(function)
    file = export(model, tmp_path, example=sample(2))
    assert file.shapes()["input"] == [2, 4, 6, 8]
    assert sqnr(model(sample(2)), file(input=sample(2))["output"]) > 100


def test_several_inputs_and_outputs(sqnr, tmp_path):
    class Pair(Around):
        def forward(self, x, y, gain):
            return self.layer(x) * gain, y, (x + y).flatten(0, 1)

    model = Pair(None)
    file = export(model, tmp_path, example={"x": sample(2), "y": sample(2) + 1, "gain": VECTOR})
    inputs = {"x": sample(3), "y": sample(3) * 2, "gain": VECTOR + 1}
    for expected, actual in zip(model(**inputs), file(**inputs).values(), strict=True):
        assert sqnr(expected, actual) > 100


def through_a_view(x):
    x[:, 0].mul_(2)
    return x + 1


def changed_constant(x):
    offset = torch.ones(8)
    y = x + offset
    offset.mul_(2)
    return y + offset


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.sort().values, "aten::sort has no ONNX translation"),
        (lambda x: x * x.sum().item(), "into the host with aten::item"),
        (lambda x: x if x.sum() > 0 else -x, "into the host"),
        (lambda x: x.div(2, rounding_mode="floor"), "aten::div.*rounding mode"),
        (lambda x: torch.add(x, x, out=torch.empty(x.shape)), "aten::add with `out`"),
        (lambda x: x.data + 1, "`.data`"),
        (through_a_view, "changed in place"),
        (changed_constant, "changes a constant"),
    ],
)
def test_what_cannot_be_traced_is_named(function, message, tmp_path):
    model = Around(function)
    with pytest.raises(wrapq.Error, match=message):
        wrapq.export_onnx(model, tmp_path / "model.onnx", sample(2))
    assert not list(tmp_path.iterdir())
    # The failed trace left nothing behind on this thread.
    export(Around(torch.relu), tmp_path, example=sample(2))


def test_example_is_left_as_it_was(tmp_path):
    example = sample(2)
    wrapq.export_onnx(
        nn.Sequential(nn.ReLU(inplace=True), Around(torch.neg)), tmp_path / "model.onnx", example
    )
    assert torch.equal(example, sample(2))


def test_module_needs_an_example_and_takes_no_length(tmp_path):
    with pytest.raises(wrapq.Error, match="needs an example"):
        wrapq.export_onnx(Around(torch.neg), tmp_path / "model.onnx")
    with pytest.raises(wrapq.Error, match="only a text model takes a length"):
        wrapq.export_onnx(Around(torch.neg), tmp_path / "model.onnx", sample(2), length=4)
