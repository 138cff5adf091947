"""What `prepare` makes of the layers and the structure of any module."""

import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import wrapq

PLAIN = wrapq.Recipe(steps=[])


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Net(nn.Module):
    """The layers that it is given, and a function of itself and its input as its forward."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.function(self, x)


def quantize_and_check(model, x, sqnr, recipe=PLAIN, least=25):
    """The prepared model is the float one, and the converted one is near it and not the same."""
    q = wrapq.prepare(model.eval(), recipe)
    assert q.state_dict().keys() == model.state_dict().keys()
    wrapq.calibrate(q, [x])
    torch.testing.assert_close(q(x), model(x), atol=1e-4, rtol=1e-4)
    assert least < sqnr(model(x), wrapq.convert(q)(x)) < 70
    return q


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x.flip(-1))


class Padded(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(F.pad(x, (0, 1, 0, 1)), self.weight, self.bias, self.stride, groups=self.groups)


class Reflecting(nn.Conv1d):
    pass


class Shifted(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids + 2) * 3


def hooked():
    layer = nn.Linear(8, 4)
    layer.register_forward_hook(lambda _module, _args, y: y + 1)
    return layer


@pytest.mark.parametrize(
    ("make", "make_input"),
    [
        (lambda: Doubled(8, 4), lambda: torch.randn(16, 8)),
        (lambda: Padded(4, 4, 2, stride=2, groups=2), lambda: torch.randn(4, 4, 7, 7)),
        (lambda: Reflecting(4, 4, 3, padding=1, padding_mode="reflect"), lambda: torch.randn(4, 4, 9)),
        (lambda: Shifted(12, 8), lambda: torch.randint(10, (4, 5))),
        (hooked, lambda: torch.randn(16, 8)),
    ],
)
def test_a_subclass_keeps_its_class_and_its_forward(make, make_input, both_ways, sqnr):
    model = nn.Sequential(make())
    q = quantize_and_check(model, make_input(), sqnr, wrapq.Recipe(**both_ways))
    assert type(q[0]) is type(model[0])
    assert wrapq.quantizers(q)["0.weight_quantizer"].has_codes


def test_transformers_conv1d(both_ways, sqnr):
    model = nn.Sequential(transformers.Conv1D(6, 8))
    q = quantize_and_check(model, torch.randn(4, 5, 8), sqnr, wrapq.Recipe(**both_ways))
    assert q[0].weight.shape == (8, 6)
    assert wrapq.quantizers(q)["0.weight_quantizer"].scale.shape == (6, 1)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"batch_first": True},
        {"kdim": 6, "vdim": 4},
        {"bias": False},
        {"add_bias_kv": True, "add_zero_attn": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("is_batched", [True, False])
def test_multihead_attention(settings, need_weights, is_batched, sqnr):
    model = nn.MultiheadAttention(8, 2, **settings).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    batch = (3,) if is_batched else ()
    inputs = [
        torch.randn(length, *batch, width) for length, width in ((4, 8), (5, model.kdim), (5, model.vdim))
    ]
    if model.batch_first and is_batched:
        inputs = [x.transpose(0, 1) for x in inputs]
    padding, mask = torch.rand(*batch, 5) > 0.7, torch.rand(6 if is_batched else 2, 4, 5) > 0.7
    padding[..., 0] = mask[..., 0] = False
    call = (*inputs, padding, need_weights, mask)
    q = wrapq.prepare(model, PLAIN)
    torch.testing.assert_close(q(*call), model(*call))
    assert 25 < sqnr(model(*call)[0], wrapq.convert(q)(*call)[0]) < 70
    assert len(wrapq.quantizers(q)) == 8


def test_the_fast_path_of_an_encoder_hides_no_quantizer(both_ways, sqnr):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
    q = quantize_and_check(model, torch.randn(8, 6, 16), sqnr, wrapq.Recipe(**both_ways))
    found = wrapq.quantizers(q)
    assert len(found) == 2 * (6 + 4)
    assert (
        found["layers.1.self_attn.v_proj.input_quantizer"].name == "layers.1.self_attn.q_proj.input_quantizer"
    )


def siblings(function=lambda net, x: net.a(x) + net.b(x) + net.c(2 * x)):
    return Net(function, a=nn.Linear(8, 8), b=nn.Linear(8, 8), c=nn.Linear(8, 8))


@pytest.mark.parametrize("by_calling", [True, False])
def test_layers_that_read_one_tensor_share_a_quantizer(by_calling):
    q, x = wrapq.prepare(siblings(), PLAIN), torch.randn(16, 8)
    q(x) if by_calling else wrapq.calibrate(q, iter([x]))
    found = wrapq.quantizers(q)
    assert [name for name in found if "input" in name] == ["a.input_quantizer", "c.input_quantizer"]
    assert found["b.input_quantizer"].range().high == x.max()


def test_a_call_that_cannot_be_followed_is_named(sqnr):
    model, x = (
        siblings(lambda net, pair: net.a(pair[0]) + net.b(pair[0]) + net.c(pair[0])),
        torch.randn(16, 8),
    )
    call = ([x, threading.Lock()],)
    with pytest.warns(UserWarning, match="structure could not be followed.*lock"):
        q = wrapq.quantize(model, PLAIN, [call])
    assert sqnr(model(*call), q(*call)) > 25


def test_a_tensor_that_was_written_to_is_another():
    q = wrapq.quantize(
        siblings(lambda net, x: net.a(x) + net.b(x.mul_(9)) + net.c(x)), PLAIN, torch.randn(16, 8)
    )
    assert wrapq.quantizers(q)["b.input_quantizer"].aliases == ["c.input_quantizer"]


def test_settings_of_a_shared_input():
    def inputs(**fields):
        q = wrapq.quantize(siblings(), wrapq.Recipe(steps=[], **fields), torch.randn(16, 8))
        return {name[0]: each.spec.format for name, each in wrapq.quantizers(q).items() if "input" in name}

    assert inputs(overrides={"b.input_quantizer": "uint16"}) == {"a": "uint16", "c": "uint8"}
    assert inputs(skip=["b.input_quantizer"]) == {"c": "uint8"}
    assert inputs(skip=["a"]) == {"b": "uint8", "c": "uint8"}
    with pytest.raises(wrapq.Error, match=r"a\.input_quantizer.*b\.input_quantizer.*conflict"):
        inputs(overrides={"a.input_quantizer": "int8", "b.input_quantizer": "uint16"})


def test_a_layer_called_twice_covers_both_inputs(both_ways, sqnr):
    model = siblings(lambda net, x: net.a(x) + net.b(x) + net.c(net.a(5 * x)))
    x = torch.randn(64, 8)
    found = wrapq.quantizers(quantize_and_check(model, x, sqnr, wrapq.Recipe(**both_ways)))
    assert found["a.input_quantizer"].scale > 3 * found["b.input_quantizer"].scale


def tied():
    model = Net(
        lambda net, ids: net.head(net.table(ids).tanh()), table=nn.Embedding(40, 32), head=nn.Linear(32, 40)
    )
    model.head.weight = model.table.weight
    return model


def test_tied_weights(sqnr):
    ids = torch.randint(40, (4, 9))
    assert list(wrapq.quantizers(quantize_and_check(tied(), ids, sqnr))) == ["table.weight_quantizer"]
    recipe = wrapq.Recipe(steps=[], overrides={"head.weight_quantizer": "int4"})
    q = quantize_and_check(tied(), ids, sqnr, recipe, least=15)
    assert q.head.weight is q.table.weight
    assert [each.spec.format for each in wrapq.quantizers(q).values()] == ["int8", "int4"]


@pytest.mark.parametrize(("offset", "is_untied"), [(0, False), (300, True)])
def test_a_head_gets_its_own_codes_only_if_the_tie_harms_it(offset, is_untied):
    model, ids = tied(), torch.randint(40, (16, 32))
    massive = torch.zeros(32).index_fill(0, torch.tensor([3]), offset)
    model.function = lambda net, ids: net.head(net.table(ids).tanh() + massive)
    q = wrapq.quantize(model, "w8a8", ids.split(2))
    assert (len(wrapq.quantizers(q)) == 2) == is_untied
    assert (q(ids) - model(ids)).std() < 0.1


class Frozen(nn.Module):
    def __init__(self, width, epsilon=1e-5):
        super().__init__()
        self.secret_epsilon = epsilon
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.ones(width))

    def forward(self, x):
        factor = self.weight * (self.running_var + self.secret_epsilon).rsqrt()
        return x * factor.view(-1, 1, 1) + (self.bias - self.running_mean * factor).view(-1, 1, 1)


class NormAndTanh(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


def with_statistics(model):
    for name, tensor in model.state_dict().items():
        if name.startswith("norm") and tensor.is_floating_point():
            tensor.uniform_(0.5, 2) if name.endswith("var") else tensor.normal_()
    return model


def folded_norms(q):
    return [layer.folded_norm for layer in wrapq.as_model(q).layers() if layer.folded_norm]


@pytest.mark.parametrize(
    ("layer", "norm", "shape"),
    [
        (lambda: nn.Conv2d(3, 6, 3, bias=False), lambda: nn.BatchNorm2d(6), (8, 3, 6, 6)),
        (lambda: nn.Conv2d(3, 6, 3), lambda: nn.BatchNorm2d(6, affine=False), (8, 3, 6, 6)),
        (lambda: nn.Conv2d(3, 6, 3), lambda: Frozen(6), (8, 3, 6, 6)),
        (lambda: nn.Conv2d(3, 6, 3), lambda: NormAndTanh(6), (8, 3, 6, 6)),
        (lambda: nn.ConvTranspose2d(3, 6, 3, bias=False), lambda: nn.BatchNorm2d(6), (8, 3, 6, 6)),
        (lambda: nn.Linear(16, 6), lambda: nn.BatchNorm1d(6), (64, 16)),
    ],
)
def test_a_batch_norm_is_folded(layer, norm, shape, both_ways, sqnr):
    model = with_statistics(Net(lambda net, x: net.norm(net.layer(x)), layer=layer(), norm=norm()))
    if model.norm.weight is not None:
        model.norm.weight[0] = 0
    q = quantize_and_check(model, torch.randn(shape), sqnr, wrapq.Recipe(**both_ways))
    assert folded_norms(q) == ["norm"]
    assert torch.equal(q.layer.weight, model.layer.weight)


@pytest.mark.parametrize(
    ("function", "norm"),
    [
        (lambda net, x: net.norm(y := net.layer(x)) + y, nn.BatchNorm2d),
        (lambda net, x: net.norm(net.layer(x)) + net.norm(x), nn.BatchNorm2d),
        (lambda net, x: net.layer(net.norm(net.layer(x))), nn.BatchNorm2d),
        (lambda net, x: net.norm(net.layer(x).relu_()), nn.BatchNorm2d),
        (lambda net, x: net.norm(net.layer(x)), lambda width: Frozen(width, epsilon=0.5)),
        (
            lambda net, x: net.norm(net.layer(x)),
            lambda width: nn.BatchNorm2d(width, track_running_stats=False),
        ),
    ],
)
def test_a_norm_that_cannot_be_folded_stays(function, norm, sqnr):
    model = with_statistics(Net(function, layer=nn.Conv2d(4, 4, 1), norm=norm(4)))
    assert not folded_norms(quantize_and_check(model, torch.randn(8, 4, 5, 5), sqnr))


def test_chained_convolutions_are_rounded_once_and_equalized(sqnr):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3))
    factors = torch.logspace(-1.5, 1.5, 16)
    model[0].weight.mul_(factors.view(-1, 1, 1, 1)), model[0].bias.mul_(factors)
    model[2].weight.div_(factors.view(-1, 1, 1))
    x = torch.randn(16, 3, 10, 10)
    plain = quantize_and_check(model, x, sqnr, least=0)
    between = wrapq.quantizers(plain)["0.output_quantizer"]
    assert (between.name, between.zero_point) == ("2.input_quantizer", 0)
    equalized = quantize_and_check(model, x, sqnr, wrapq.Recipe(steps=["equalize"]))
    assert sqnr(model(x), equalized(x)) > sqnr(model(x), plain(x)) + 10


def test_patterns_by_class():
    block = Net(lambda net, x: net.b(net.a(x)), a=Doubled(8, 8), b=nn.Linear(8, 8))
    model = nn.Sequential(nn.Embedding(9, 8), block, nn.Linear(8, 8), nn.GRU(8, 8))

    def formats(skip=(), **fields):
        recipe = wrapq.Recipe(skip=[nn.GRU, *skip], **fields)
        assert wrapq.Recipe.from_json(recipe.to_json()) == recipe
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            found = wrapq.quantizers(wrapq.prepare(model, recipe))
        return {
            name.removesuffix(".weight_quantizer"): q.spec.format
            for name, q in found.items()
            if "weight" in name
        }

    assert list(formats([nn.Linear])) == ["0"]
    assert list(formats([Doubled, nn.Embedding])) == ["1.b", "2"]
    assert list(formats([Net])) == ["0", "2"]
    assert formats(overrides={nn.Embedding: "int4", "<Net>.b.weight_quantizer": "int5"}) == {
        "0": "int4",
        "1.a": "int8",
        "1.b": "int5",
        "2": "int8",
    }
    with pytest.raises(wrapq.Error, match=r"<Conv2d>.*matches no"):
        formats([nn.Conv2d])
    with pytest.raises(wrapq.Error, match="matches no"):
        formats(["*Doubled*"])


class Projection(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(4, 8))

    def forward(self, x):
        return (x @ self.kernel.T).tanh()


def wrap_projection(projection):
    linear = nn.Linear(8, 4, bias=False)
    linear.weight = projection.kernel
    return nn.Sequential(linear, nn.Tanh(), wrapq.QuantIdentity())


def test_a_wrapper_of_the_users(sqnr, tmp_path):
    model, x = nn.Sequential(nn.Linear(8, 8), Projection()), torch.randn(32, 8)
    wrapq.register_wrapper(Projection, wrap_projection)
    try:
        q = wrapq.quantize(model, PLAIN, x)
        wrapq.save(q, tmp_path)
        assert torch.equal(wrapq.load(tmp_path, model)(x), q(x))
    finally:
        wrapq.register_wrapper(Projection, None)
    assert list(wrapq.quantizers(q))[2:] == [
        "1.0.input_quantizer",
        "1.0.weight_quantizer",
        "1.2.output_quantizer",
    ]
    assert 25 < sqnr(model(x), q(x)) < 70
    assert type(wrapq.prepare(model)[1]) is Projection
    with pytest.raises(wrapq.Error, match="class of modules"):
        wrapq.register_wrapper(Projection(), wrap_projection)


def test_layers_that_cannot_be_quantized_are_named_in_one_warning():
    model = nn.ModuleDict(
        {
            "plain": nn.Linear(8, 8),
            "recurrent": nn.GRU(8, 8),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
            "layer_norm": nn.LayerNorm(8),
        }
    )
    with pytest.warns(UserWarning, match="recurrent.*normed") as caught:
        q = wrapq.prepare(model)
    assert len(caught) == 1
    assert "layer_norm" not in str(caught[0].message)
    assert list(wrapq.quantizers(q)) == ["plain.input_quantizer", "plain.weight_quantizer"]


def test_a_weight_that_is_read_directly_is_named_and_saved(both_ways, tmp_path):
    def function(net, x):
        return net.a(x.to(net.a.weight.dtype)) + F.linear(x, net.b.weight) + net.c(x) + net.c.weight[0]

    x = torch.randn(32, 8)
    with pytest.warns(UserWarning, match="directly.*: 'b', 'c'$") as caught:
        q = wrapq.quantize(siblings(function), wrapq.Recipe(**both_ways), x)
    assert len(caught) == 1
    assert "b.weight_quantizer" not in wrapq.quantizers(q)
    wrapq.save(q, tmp_path)
    assert torch.equal(wrapq.load(tmp_path, siblings(function))(x), q(x))


def test_a_table_that_is_only_tied_is_not_named():
    model = tied()
    model.shared = nn.Embedding(40, 32)
    model.shared.weight = model.table.weight
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        q = wrapq.quantize(model, "w8a8", torch.randint(40, (4, 9)))
    assert len(wrapq.quantizers(q)) == 1


def test_a_layer_that_never_ran_is_named(both_ways):
    model = Net(lambda net, x: net.a(x), a=nn.Linear(8, 8), table=nn.Embedding(4, 8), spare=nn.Linear(8, 8))
    with pytest.warns(UserWarning, match="no calibration batch reached.*'spare', 'table'"):
        wrapq.quantize(model, wrapq.Recipe(**both_ways), torch.randn(32, 8))


@pytest.mark.parametrize("family", ["Mixtral", "GptOss"])
def test_experts_that_saw_no_tokens_are_quantized(family, both_ways, sqnr):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "vocab_size": 64,
        "head_dim": 16,
    }
    config = getattr(transformers, f"{family}Config")(
        **sizes, num_attention_heads=2, num_key_value_heads=2, num_local_experts=16, num_experts_per_tok=2
    )
    model = getattr(transformers, f"{family}Model")(config).eval()
    experts, ids = model.layers[0].mlp.experts, torch.randint(64, (4, 16))
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.2)
    q = wrapq.prepare(
        model, wrapq.Recipe(**both_ways, skip=["*.mlp.gate" if family == "Mixtral" else "*.router"])
    )
    wrapq.calibrate(q, [ids[:1, :3]])
    with wrapq.DisabledScope(wrapq.quantizers(q)):
        assert sqnr(model(ids)[0], q(ids)[0]) > 90
    with pytest.warns(UserWarning, match=r"no calibration batch reached.*experts\.\d+\.gate_up_proj"):
        wrapq.convert(q)
    weights = [each for name, each in wrapq.quantizers(q).items() if "experts" in name and "weight" in name]
    assert [each.has_codes for each in weights] == [True] * 32
    assert q(ids)[0].isfinite().all()
