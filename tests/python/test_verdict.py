"""The verdict, against figures worked out from transformers' float model."""

import json

import pytest
import torch
from hard_models import batches, features, harden, mlp, normal, texts, with_image
from torch import nn

import wrapq

pytestmark = pytest.mark.usefixtures("no_gradients")
PLAIN = wrapq.Recipe("w8a8", steps=[])


def assert_figures(verdict, expected, actual, ids, sqnr):
    """`expected` and `actual` are logits of [samples, length, vocabulary]."""
    wanted, found = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
    losses = [-side[:, :-1].gather(2, ids[:, 1:, None]) for side in (wanted, found)]
    assert verdict.perplexity.reference == pytest.approx(losses[0].mean().exp().item(), rel=1e-4)
    assert verdict.perplexity.quantized == pytest.approx(losses[1].mean().exp().item(), rel=1e-4)
    assert verdict.kl == pytest.approx((wanted.exp() * (wanted - found)).sum(-1).mean().item(), rel=1e-2)
    agreement = (wanted.argmax(-1) == found.argmax(-1)).double().mean().item()
    assert verdict.top1_agreement == pytest.approx(agreement, abs=0.01)
    assert verdict.sqnr_db == pytest.approx(sqnr(expected, actual), abs=0.02)
    cosine = torch.cosine_similarity(expected.double().flatten(), actual.double().flatten(), 0).item()
    assert verdict.cosine == pytest.approx(cosine, abs=1e-4)
    assert (verdict.samples, verdict.tokens) == (len(ids), ids.numel())


@pytest.mark.parametrize("preset", ["w8a8", "w4a16", "npu"])
def test_the_figures_are_those_against_the_float_model(preset, llama, sqnr):
    quantized = wrapq.quantize(harden(llama), preset, texts().split(2))
    ids = texts(3, seed=1)
    before = quantized(ids).logits
    verdict = wrapq.verdict(quantized, iter(ids.split(1)))
    actual = torch.cat([quantized(row).logits for row in ids.split(1)])
    assert_figures(verdict, llama(ids).logits, actual, ids, sqnr)
    assert verdict.source == "data"
    assert torch.equal(quantized(ids).logits, before)


def test_a_large_vocabulary_is_taken_in_chunks(make_model, make_ids, sqnr):
    model = make_model(vocab_size=140_000, hidden_size=32, num_hidden_layers=1)
    quantized, ids = wrapq.quantize(model, wrapq.Recipe("w4a16", steps=[])), make_ids(1, 128)
    assert_figures(wrapq.verdict(quantized, [ids]), model(ids).logits, quantized(ids).logits, ids, sqnr)


def test_padding_counts_for_nothing(llama, make_ids):
    quantized, ids = wrapq.quantize(llama, PLAIN, texts()), make_ids(2, 12)
    mask = torch.ones_like(ids)
    mask[0, :5] = mask[1, 9:] = 0
    padded = wrapq.verdict(quantized, {"input_ids": ids, "attention_mask": mask})
    assert padded.to_json() == wrapq.verdict(quantized, [ids[:1, 5:], ids[1:, :9]]).to_json()


def test_it_says_what_it_measured_on(llama):
    ids = texts(8)
    stepped = wrapq.quantize(llama, "w8a8", ids)
    assert wrapq.verdict(stepped).source == "held_out"
    assert wrapq.verdict(stepped).kl == wrapq.verdict(stepped, ids[3::4]).kl
    assert "also fitted" in str(wrapq.verdict(wrapq.quantize(llama, "w8a8", ids[:2])))
    plain = wrapq.quantize(llama, PLAIN, ids.split(1))
    assert wrapq.verdict(plain).source == "calibration"
    assert wrapq.verdict(plain).kl == wrapq.verdict(plain, ids[-4:]).kl


def test_without_any_data_the_float_model_writes_text(llama):
    state = torch.get_rng_state()
    fine, coarse = (
        wrapq.verdict(wrapq.quantize(llama, wrapq.Recipe("w4a16", weights=bits, steps=[])))
        for bits in ("int8", "int2")
    )
    assert (fine.source, fine.grade, coarse.grade) == ("sampled", "intact", "damaged")
    assert fine.perplexity.reference == coarse.perplexity.reference
    assert torch.equal(torch.get_rng_state(), state)


def test_a_tensor_ruined_by_one_massive_row_is_named_first(sqnr):
    x = normal(200, 64)
    x[0] *= 3000
    quantized = wrapq.quantize(nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 8)), PLAIN, x)
    assert sqnr(x, wrapq.quantizers(quantized)["0.input_quantizer"](x)) > 30
    verdict = wrapq.verdict(quantized)
    worst, second = verdict.worst_tensors[:2]
    assert (verdict.grade, worst.name, worst.format) == ("damaged", "0.input_quantizer", "uint8")
    assert worst.sqnr_db < 1
    assert second.sqnr_db > 30
    assert (verdict.kl, verdict.perplexity) == (None, None)


@pytest.mark.parametrize(
    "place",
    ["model.layers.1.mlp.up_proj.weight", "model.layers.0.self_attn.key", "model.embed_tokens.weight"],
)
def test_a_coarse_tensor_is_named_and_masks_are_not(place, llama):
    recipe = wrapq.Recipe("npu", steps=["smooth"], overrides={f"{place}_quantizer": "int3"})
    worst, second = wrapq.verdict(wrapq.quantize(llama, recipe, texts())).worst_tensors[:2]
    assert worst.name == f"{place}_quantizer"
    assert worst.sqnr_db < 16 < 28 < second.sqnr_db


def test_quantize_prints_keeps_and_warns(llama, capsys, recwarn):
    harden(llama)
    good = wrapq.quantize(llama, "w8a16", iter(texts().split(1)), verdict=True)
    assert (good.verdict.grade, len(recwarn)) == ("intact", 0)
    assert capsys.readouterr().out == f"{good.verdict}\n"
    with pytest.warns(UserWarning, match="model is damaged"):
        bad = wrapq.quantize(llama, wrapq.Recipe("w4a16", steps=[]), iter(texts().split(1)), verdict=True)
    assert (bad.verdict.source, bad.verdict.samples) == ("data", 4)
    assert json.loads(bad.verdict.to_json())["worst_tensors"][0]["name"] in capsys.readouterr().out


class Awkward(nn.Module):
    """Takes nested and plain arguments, changes its input, and gives a loss first."""

    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, inputs, *, gain):
        y = self.body(inputs["x"].mul_(gain))
        return y.mean(), y


def test_kept_batches_are_called_as_they_were_given(both_ways, sqnr):
    def call(module, seed):
        return module({"x": features(seed=seed)}, gain=seed + 1)[1]

    model = Awkward()
    data = [{"inputs": {"x": features(seed=seed)}, "gain": seed + 1} for seed in range(4)]
    quantized = wrapq.quantize(model, wrapq.Recipe("w8a8", **both_ways), data)
    verdict = wrapq.verdict(quantized)
    assert verdict.samples == (4 if both_ways else 1)
    expected, actual = (
        torch.cat([call(m, seed) for seed in range(4 - verdict.samples, 4)]) for m in (model, quantized)
    )
    assert verdict.sqnr_db == pytest.approx(sqnr(expected, actual), abs=0.05)


def test_convolutions(sqnr):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.ConvTranspose2d(8, 4, 2))
    x = normal(4, 3, 8, 8)
    quantized = wrapq.quantize(model, "w8a8", [x])
    verdict = wrapq.verdict(quantized, [x])
    assert verdict.sqnr_db == pytest.approx(sqnr(model(x), quantized(x)), abs=0.01)
    assert all(30 < tensor.sqnr_db < 60 for tensor in verdict.worst_tensors)


def test_images_and_models_without_a_head(make_model):
    model = make_model("qwen3_vl")
    data = [with_image(model, texts(seed=seed)) for seed in range(4)]
    verdict = wrapq.verdict(wrapq.quantize(model, "w8a8", data))
    assert (verdict.grade, verdict.tokens) == ("intact", 32)
    verdict = wrapq.verdict(wrapq.quantize(make_model(auto_class="AutoModel"), "w8a8", texts()))
    assert (verdict.grade, verdict.kl) == ("intact", None)


def test_nan_is_damage(llama):
    quantized = wrapq.quantize(llama, PLAIN, texts())
    quantized.model.norm.weight[3] = torch.nan
    verdict = wrapq.verdict(quantized)
    assert (verdict.grade, verdict.non_finite) == ("damaged", 8 * 32 * 128)
    assert json.loads(verdict.to_json())["kl"] is None


def test_refusals_leave_every_quantizer_as_it_was(llama):
    with pytest.raises(wrapq.Error, match="not converted"):
        wrapq.verdict(wrapq.prepare(llama))
    with pytest.raises(wrapq.Error, match="Give it data"):
        wrapq.verdict(wrapq.quantize(mlp(), wrapq.Recipe("w4a16", steps=[])))
    quantized = wrapq.quantize(llama, PLAIN, texts())
    wrapq.quantizers(quantized)["lm_head.weight_quantizer"].enabled = False
    for data, message in (([], "no sample"), ([texts(), texts() + 500], "batch 1: the token id")):
        with pytest.raises(wrapq.Error, match=message):
            wrapq.verdict(quantized, data)
    assert [name for name, q in wrapq.quantizers(quantized).items() if not q.enabled] == [
        "model.embed_tokens.weight_quantizer"
    ]
    quantized = wrapq.quantize(mlp(), PLAIN, batches(features, 1))
    with pytest.raises(wrapq.Error, match="takes 64 features"):
        wrapq.verdict(quantized, [normal(2, 3)])
    assert all(quantizer.enabled for quantizer in wrapq.quantizers(quantized).values())
