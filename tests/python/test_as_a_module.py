"""A prepared model does what any module does, and leaves the original alone."""

import copy
import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import wrapq


class Gained(nn.Linear):
    def forward(self, x):
        return 1.5 * super().forward(x)


class Everything(nn.Module):
    """One of each way in which a layer is taken over."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(24, 16)
        self.convolutions = nn.Sequential(
            nn.Conv1d(16, 16, 3, padding=1, bias=False), nn.BatchNorm1d(16), nn.ReLU()
        )
        self.convolutions[1].running_mean.normal_()
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.norm = nn.LayerNorm(16)
        self.transposed, self.subclass = transformers.Conv1D(16, 16), Gained(16, 16)
        self.head = nn.Linear(16, 24, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.convolutions(self.table(ids).mT).mT
        x = self.norm(x + self.attention(x, x, x)[0])
        return self.head(self.transposed(x) + self.subclass(x))


def build(seed=0):
    torch.manual_seed(seed)
    return Everything().eval()


IDS = torch.randint(24, (8, 12), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def q(both_ways):
    return wrapq.quantize(build(), wrapq.Recipe(**both_ways), IDS.split(2))


@pytest.fixture(autouse=True)
def without_gradients(no_gradients):
    pass


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIERS = pytest.mark.parametrize(
    "copier", [copy.deepcopy, lambda q: pickle.loads(pickle.dumps(q)), through_torch_save]
)


@COPIERS
def test_a_copy_is_equal_and_apart(q, copier):
    expected, twin = q(IDS), copier(q)
    assert torch.equal(twin(IDS), expected)
    assert twin.head.weight is twin.table.weight
    assert str(twin) == str(q)
    assert len(wrapq.step_notes(twin)) == len(wrapq.step_notes(q))
    wrapq.quantizers(twin)["subclass.input_quantizer"].enabled = False
    twin.attention.in_proj_bias.add_(1)
    assert not torch.equal(twin(IDS), expected)
    assert torch.equal(q(IDS), expected)


@COPIERS
@pytest.mark.parametrize("calibrated_batches", [0, 1])
def test_a_copy_goes_on_from_any_stage(copier, calibrated_batches, both_ways):
    q, batches = wrapq.prepare(build(), wrapq.Recipe(**both_ways)), IDS.split(4)
    if calibrated_batches:
        wrapq.calibrate(q, batches[:1])
    twin = copier(q)
    for each in (q, twin):
        wrapq.calibrate(each, batches[calibrated_batches:])
        wrapq.convert(each)
    assert torch.equal(twin(IDS), q(IDS))


def test_a_copied_part_still_rounds(q):
    x = torch.randn(3, 5, 16)
    assert torch.equal(copy.deepcopy(q.transposed)(x), q.transposed(x))


@COPIERS
def test_a_decoder_is_copied_with_its_verdict(llama, make_ids, copier):
    q = wrapq.quantize(llama, "w8a8", make_ids(8), verdict=True)
    twin = copier(q)
    assert torch.equal(twin(make_ids(seed=1)).logits, q(make_ids(seed=1)).logits)
    assert twin.verdict.to_json() == q.verdict.to_json()


@pytest.mark.parametrize("assign", [False, True])
def test_the_state_dict_holds_the_quantizers(q, assign, tmp_path):
    safetensors.torch.save_file(
        {name: tensor.clone() for name, tensor in q.state_dict().items()}, tmp_path / "state"
    )
    other = wrapq.prepare(build(seed=1))
    other.load_state_dict(safetensors.torch.load_file(tmp_path / "state"), assign=assign)
    assert torch.equal(other(IDS), q(IDS))
    assert "wrapq.subclass.weight_quantizer.scale" in other.state_dict()


def test_the_state_dict_of_a_model_around_it(q):
    other = nn.Sequential(wrapq.prepare(build(seed=1)))
    other.load_state_dict(nn.Sequential(q).state_dict())
    assert torch.equal(other(IDS), q(IDS))


def test_a_float_state_dict_leaves_the_quantizers(q):
    expected = q(IDS)
    q.load_state_dict(build().state_dict())
    assert torch.equal(q(IDS), expected)


def test_a_damaged_state_dict_is_refused(q):
    state, expected = q.state_dict(), q(IDS)
    del state["wrapq.subclass.weight_quantizer.codes"]
    with pytest.raises(wrapq.Error, match=r"subclass\.weight_quantizer\.codes.*missing"):
        q.load_state_dict(state)
    assert torch.equal(q(IDS), expected)


def test_save_and_load(q, tmp_path):
    wrapq.save(q, tmp_path)
    loaded = wrapq.load(tmp_path, build(seed=1))
    assert torch.equal(copy.deepcopy(loaded)(IDS), q(IDS))
    stored = safetensors.torch.load_file(next(tmp_path.glob("*.safetensors")))
    assert (
        not {"float.attention.in_proj_weight", "float.transposed.weight", "float.subclass.weight"}
        & stored.keys()
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_another_type_keeps_the_scales(q, dtype, sqnr):
    expected, scale = q(IDS), wrapq.quantizers(q)["transposed.weight_quantizer"].scale.clone()
    actual = q.to(dtype)(IDS)
    assert actual.dtype == dtype
    assert sqnr(expected, actual) > 25
    assert torch.equal(wrapq.quantizers(q)["transposed.weight_quantizer"].scale, scale)


def test_compiled(q):
    torch.testing.assert_close(torch.compile(q, backend="aot_eager")(IDS), q(IDS))


def test_torch_export_is_refused(q):
    with pytest.raises(wrapq.Error, match="Use export_onnx"):
        torch.export.export(q, (IDS,))


def test_calls_from_several_threads():
    alone, shared = (wrapq.prepare(build(), wrapq.Recipe(steps=[])) for _ in range(2))
    batches = list(IDS.split(1)) * 4
    wrapq.calibrate(alone, batches)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(torch.no_grad()(shared), batches))
        wrapq.convert(alone), wrapq.convert(shared)
        for batch, actual in zip(batches, pool.map(torch.no_grad()(shared), batches), strict=True):
            assert torch.equal(actual, alone(batch))


def test_generate_with_a_cache():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=24, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    q = wrapq.prepare(model, wrapq.Recipe(steps=[]))
    assert torch.equal(q.generate(IDS[:1], **options), model.generate(IDS[:1], **options))
    wrapq.convert(q)
    assert torch.equal(q.generate(IDS[:1], **options), q.generate(IDS[:1], use_cache=False, **options))


def test_quantizers_are_switched_off_one_by_one(q):
    previous = q(IDS)
    for quantizer in wrapq.quantizers(q).values():
        quantizer.enabled = False
        before, previous = previous, q(IDS)
        assert not torch.equal(before, previous), quantizer.name
    torch.testing.assert_close(previous, build()(IDS), atol=1e-4, rtol=1e-4)


def test_printing_shows_the_quantizers(q):
    wrapq.quantizers(q)["subclass.weight_quantizer"].enabled = False
    rows = {line.split()[0]: line for line in str(q).splitlines()}
    assert " off " in rows["subclass.weight_quantizer"]
    shared = wrapq.quantizers(q)["attention.v_proj.input_quantizer"]
    assert rows[shared.name].split()[-4:] == ["on", f"{shared.scale:.3g}", str(int(shared.zero_point)), "3"]
    assert q._repr_html_().count("<tr>") == 1 + len(wrapq.quantizers(q))
    assert wrapq.quantizers(q)._repr_html_() == q._repr_html_()


def test_a_model_of_plain_layers_is_freed_at_once():
    q = wrapq.quantize(nn.Sequential(nn.Linear(8, 8)), "w8a8", torch.randn(32, 8))
    layer = weakref.ref(q[0])
    gc.disable()
    try:
        del q
        assert layer() is None
    finally:
        gc.enable()


def test_nothing_changes_the_original(tmp_path):
    model = build().train()
    before = pickle.dumps(model), str(model)
    state = copy.deepcopy(model.state_dict())
    q = wrapq.quantize(model, "w8a8", IDS.split(2))
    wrapq.begin_training(q)
    with torch.enable_grad():
        q(IDS).square().mean().backward()
    torch.optim.SGD(q.parameters(), 0.01).step()
    wrapq.export_onnx(wrapq.end_training(q), tmp_path / "model.onnx", IDS)
    q.load_state_dict(build(seed=1).state_dict())
    for tensor in (*q.half().eval().parameters(), *q.buffers()):
        tensor.zero_()
    assert (pickle.dumps(model), str(model)) == before
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(parameter.grad is None and parameter.requires_grad for parameter in model.parameters())
