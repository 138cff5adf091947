"""Until it is converted, a prepared model is transformers' model."""

import pytest
import torch
import transformers
from hard_models import with_image

import wrapq

PARITY_DB = 80
PLACEMENTS = ["matmuls", "attention", "everything"]
pytestmark = pytest.mark.usefixtures("no_gradients")


def padded(ids, side, count=5):
    mask = torch.ones_like(ids)
    mask[0, slice(None, count) if side == "left" else slice(-count, None)] = 0
    return {"input_ids": ids * mask, "attention_mask": mask}


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_lengths_other_than_the_calibrations(tiny_model, placement, both_ways, make_ids, sqnr):
    q = wrapq.prepare(tiny_model, wrapq.Recipe(placement=placement, **both_ways))
    wrapq.calibrate(q, [make_ids(2, 12)])
    for length in (1, 5, 40):
        ids = make_ids(3, length, seed=1)
        assert sqnr(tiny_model(ids).logits, q(ids).logits) > PARITY_DB


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding(tiny_model, side, placement, make_ids, sqnr):
    batch = padded(make_ids(2, 14), side)
    real = batch["attention_mask"].bool()
    actual = wrapq.prepare(tiny_model, wrapq.Recipe(placement=placement))(**batch).logits
    assert sqnr(tiny_model(**batch).logits[real], actual[real]) > PARITY_DB
    assert actual.isfinite().all()


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_transformers_cache(tiny_model, placement, make_ids, sqnr):
    ids = make_ids(2, 16)
    q = wrapq.prepare(tiny_model, wrapq.Recipe(placement=placement))
    cache, logits = None, []
    for piece in ids.split([7, 1, 4, 1, 3], dim=1):
        outputs = q(piece, cache=cache, use_cache=True)
        cache = outputs.cache
        logits.append(outputs.logits)
    assert cache.get_seq_length() == 16
    assert sqnr(tiny_model(ids).logits, torch.cat(logits, 1)) > PARITY_DB


def test_own_cache(tiny_model, make_ids, sqnr):
    ids = make_ids(2, 16)
    model, cache = wrapq.QuantTextModel(tiny_model), wrapq.KvCache()
    logits = [model(piece, cache=cache) for piece in ids.split([9, 1, 6], dim=1)]
    assert cache.length(1) == 16
    assert sqnr(tiny_model(ids).logits, torch.cat(logits, 1)) > PARITY_DB


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}], ids=str)
def test_generate_gives_the_same_tokens(tiny_model, options, make_ids):
    batch = padded(make_ids(2, 9), "left", 3) | {"max_new_tokens": 10, "min_new_tokens": 10} | options
    assert torch.equal(wrapq.prepare(tiny_model).generate(**batch), tiny_model.generate(**batch))


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_sliding_window_in_some_layers(family, make_model, make_ids, sqnr):
    model = make_model(family, use_sliding_window=True, sliding_window=4, max_window_layers=1)
    q, ids = wrapq.prepare(model), make_ids(2, 15)
    assert sqnr(make_model(family)(ids).logits, model(ids).logits) < 40
    assert sqnr(model(ids).logits, q(ids).logits) > PARITY_DB
    assert torch.equal(q.generate(ids, max_new_tokens=8), model.generate(ids, max_new_tokens=8))


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_scaled_rope(rope, make_model, llama, make_ids, sqnr):
    original = {} if rope["rope_type"] == "linear" else {"original_max_position_embeddings": 32}
    model, ids = make_model(rope_parameters=rope | original | {"rope_theta": 500.0}), make_ids(2, 60)
    assert sqnr(llama(ids).logits, model(ids).logits) < 40
    assert sqnr(model(ids).logits, wrapq.prepare(model)(ids).logits) > PARITY_DB


def test_biases_everywhere(make_model, make_ids, sqnr):
    model = make_model(attention_bias=True, mlp_bias=True, hidden_act="gelu")
    assert sqnr(model(make_ids()).logits, wrapq.prepare(model)(make_ids()).logits) > PARITY_DB


@pytest.mark.filterwarnings("error:prepare")
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_images(placement, both_ways, make_model, make_ids, sqnr):
    model = make_model("qwen3_vl")
    batch = with_image(model, make_ids(1, 14))
    q = wrapq.prepare(model, wrapq.Recipe(placement=placement, **both_ways))
    wrapq.calibrate(q, batch)
    assert sqnr(model(**batch).logits, q(**batch).logits) > PARITY_DB
    assert torch.equal(q.generate(**batch, max_new_tokens=6), model.generate(**batch, max_new_tokens=6))
    assert not any("visual" in name for name in wrapq.quantizers(q))


def test_images_reach_the_observers(make_model, make_ids):
    model = make_model("qwen3_vl")
    batch = with_image(model, make_ids(1, 14))
    called, calibrated = (wrapq.prepare(model, wrapq.Recipe(steps=[])) for _ in range(2))
    called(**batch)
    wrapq.calibrate(calibrated, [batch])
    expected = wrapq.quantizers(wrapq.convert(called))
    for name, quantizer in wrapq.quantizers(wrapq.convert(calibrated)).items():
        torch.testing.assert_close(quantizer.scale, expected[name].scale)


def test_loss_and_hidden_states(tiny_model, make_ids, sqnr):
    batch = {"input_ids": make_ids(), "labels": make_ids(), "output_hidden_states": True}
    expected, actual = tiny_model(**batch), wrapq.prepare(tiny_model)(**batch)
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual.loss, expected.loss)
    for wanted, found in zip(expected.hidden_states, actual.hidden_states, strict=True):
        assert sqnr(wanted, found) > PARITY_DB


@pytest.mark.parametrize(
    "auto_class", ["AutoModel", "AutoModelForSequenceClassification", "AutoModelForQuestionAnswering"]
)
def test_other_heads(auto_class, make_model, make_ids, sqnr):
    model = make_model("llama", auto_class)
    q = wrapq.prepare(model)
    assert q.state_dict().keys() == model.state_dict().keys()
    assert sqnr(model(make_ids())[0], q(make_ids(), return_dict=False)[0]) > PARITY_DB


@pytest.mark.parametrize("shard_size", ["1GB", "60KB"])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
def test_from_pretrained(tiny_model, shard_size, stored, tmp_path, make_ids, sqnr):
    tiny_model.to(stored).save_pretrained(tmp_path, max_shard_size=shard_size)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard_size == "60KB")
    reference = type(tiny_model).from_pretrained(tmp_path, dtype=torch.float32)
    model = wrapq.QuantTextModel.from_pretrained(tmp_path)
    assert sqnr(reference(make_ids()).logits, model(make_ids())) > PARITY_DB
    assert sqnr(reference(make_ids()).logits, wrapq.prepare(model)(make_ids())) > PARITY_DB


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_one_decoder_layer(tiny_model, placement, make_ids, sqnr):
    layer, seen = tiny_model.get_decoder().layers[1], {}
    batch = padded(make_ids(2, 14), "right")
    real = batch["attention_mask"].bool()
    with layer.register_forward_hook(
        lambda _, args, kwargs, output: seen.update(kwargs, hidden=args[0], output=output), with_kwargs=True
    ):
        tiny_model(**batch, use_cache=False)
    q = wrapq.prepare(layer, wrapq.Recipe(placement=placement))
    assert isinstance(q, wrapq.QuantDecoderLayer)
    as_in_the_model = {name: seen[name] for name in ("attention_mask", "position_embeddings")}
    for arguments in (as_in_the_model, {"attention_mask": batch["attention_mask"]}, {}):
        assert sqnr(seen["output"][real], q(seen["hidden"], **arguments)[real]) > PARITY_DB


def test_parts_of_a_layer(make_model, sqnr):
    decoder = make_model("qwen3").model
    layer, positions = decoder.layers[0], torch.arange(3, 10)[None]
    x = torch.randn(2, 7, 64, generator=torch.Generator().manual_seed(0))
    tables = decoder.rotary_emb(x, positions)
    assert (
        sqnr(torch.stack(tables), torch.stack(wrapq.QuantRotaryEmbedding(decoder.rotary_emb)(x, positions)))
        > 80
    )
    assert sqnr(layer.mlp(x), wrapq.QuantMlp(layer.mlp)(x)) > PARITY_DB
    assert sqnr(decoder.norm(x), wrapq.QuantRMSNorm(decoder.norm)(x)) > PARITY_DB
    assert (
        sqnr(layer.self_attn(x, tables, None)[0], wrapq.QuantAttention(layer.self_attn)(x, tables)[0])
        > PARITY_DB
    )
    assert torch.equal(wrapq.QuantCausalMask()(x)[0, 0] == 0, torch.ones(7, 7).tril().bool())


def test_smollm2(sqnr):
    name = "HuggingFaceTB/SmolLM2-135M"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    texts = ["The capital of France is", "Water boils at one hundred degrees, unless you climb a"]
    q, loaded = wrapq.prepare(model), wrapq.QuantTextModel.from_pretrained(name)
    for side in ("right", "left"):
        batch = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
        real = batch["attention_mask"].bool()
        expected = model(**batch).logits[real]
        assert sqnr(expected, q(**batch).logits[real]) > PARITY_DB
        assert sqnr(expected, loaded(**batch)[real]) > PARITY_DB
    assert torch.equal(q.generate(**batch, max_new_tokens=6), model.generate(**batch, max_new_tokens=6))
