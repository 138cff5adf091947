"""With rounding off, no step changes what a model computes."""

import pytest
import torch
from hard_models import (
    applied,
    calibrated,
    features,
    harden,
    mlp,
    normal,
    notes,
    texts,
    with_image,
    without_rounding,
)

import wrapq

SAME_DB = 80
# Coarse enough for each step to be worth its cost.
COARSE = {"weights": wrapq.Spec("int4"), "inputs": "uint8", "kv_cache": "uint8"}
TRANSFORMS = {"rotate", "smooth", "hadamard"}
pytestmark = pytest.mark.usefixtures("no_gradients")


def stages(model, recipe, data, steps):
    """The model after calibration, and again converted with every quantizer off. `steps` must have applied."""
    q = calibrated(model, recipe, data)
    assert applied(q) >= set(steps)
    yield q
    yield without_rounding(wrapq.convert(q))


@pytest.fixture
def assert_same(sqnr):
    def check(model, q, batch, least_db=SAME_DB):
        expected, actual = (each(**batch, output_hidden_states=True) for each in (model, q))
        assert actual.logits.dtype == expected.logits.dtype
        assert sqnr(expected.logits, actual.logits) > least_db
        for wanted, found in zip(expected.hidden_states, actual.hidden_states, strict=True):
            # The first token would hide the others' errors.
            assert min(sqnr(wanted, found), sqnr(wanted[:, 1:], found[:, 1:])) > least_db

    return check


def assert_same_tokens(model, q, batch):
    options = {"max_new_tokens": 5, "min_new_tokens": 5}
    assert torch.equal(q.generate(**batch, **options), model.generate(**batch, **options))


@pytest.mark.parametrize("step", ["rotate", "smooth", "hadamard", "gptq", "correct_bias"])
def test_each_step_alone(tiny_model, step, assert_same):
    model, batch = harden(tiny_model), {"input_ids": texts(2, 12, seed=9)}
    recipe = wrapq.Recipe("w8a8", steps=[step], **({} if step in TRANSFORMS else COARSE))
    for q in stages(model, recipe, texts(), [step]):
        assert_same(model, q, batch)
        assert_same_tokens(model, q, batch)


@pytest.mark.parametrize(
    ("preset", "steps"),
    [
        ("w8a8", ["rotate", "smooth", "gptq"]),
        # Beside its groups of 32, some of these models decline rotation.
        ("w4a16", ["smooth", "gptq"]),
        (wrapq.Recipe("w4a16", weights=wrapq.Spec("int4", group_size=64)), ["rotate", "smooth", "gptq"]),
        ("npu", ["rotate", "smooth", "gptq"]),
    ],
    ids=["w8a8", "w4a16", "w4a16 in groups of 64", "npu"],
)
def test_all_steps_together(tiny_model, preset, steps, assert_same):
    model, ids = harden(tiny_model), texts(2, 12, seed=9)
    for q in stages(model, preset, texts(), steps):
        assert_same(model, q, {"input_ids": ids})
        assert_same(model, q, {"inputs_embeds": normal(2, 7, 64)})
        assert_same_tokens(model, q, {"input_ids": ids})
        assert torch.equal(q.get_input_embeddings()(ids), model.get_input_embeddings()(ids))


def test_promotion(make_model, assert_same):
    model = harden(make_model(num_hidden_layers=5))
    for q in stages(model, wrapq.Recipe(steps=["promote"]), texts(), ["promote"]):
        assert_same(model, q, {"input_ids": texts(2, 12, seed=9)})


@pytest.mark.parametrize("preset", ["w4a8", "npu"])
def test_images_and_deepstack(preset, make_model, assert_same):
    model = harden(make_model("qwen3_vl"))
    data = [with_image(model, ids) for ids in texts(6).split(1)]
    batch = with_image(model, texts(1, 14, seed=9))
    for q in stages(model, preset, data, ["rotate", "smooth", "gptq"]):
        assert_same(model, q, batch)
        assert_same_tokens(model, q, batch)


def test_calibration_on_embeddings(llama, assert_same):
    model = harden(llama)
    data = {"inputs_embeds": model.get_input_embeddings()(texts())}
    for q in stages(model, "w8a8", data, ["rotate", "smooth"]):
        assert_same(model, q, {"input_ids": texts(2, 12, seed=9)})


@pytest.mark.parametrize("preset", ["w4a8", "npu"])
@pytest.mark.parametrize(
    "config",
    [
        {"attention_bias": True, "mlp_bias": True},
        {"hidden_size": 96, "head_dim": 24, "intermediate_size": 80},
        {
            "hidden_size": 45,
            "head_dim": 10,
            "intermediate_size": 51,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
        },
        {"num_key_value_heads": 4, "tie_word_embeddings": False},
    ],
    ids=["biases", "96 wide", "odd widths", "no grouped queries"],
)
def test_other_shapes(config, preset, make_model, assert_same):
    model = harden(make_model(**config))
    # An odd width has only a dense rotation, which so small a model earns with 8-bit keys but not without.
    rotates = preset == "npu" or config.get("hidden_size", 64) % 2 == 0
    for q in stages(model, preset, texts(), ["smooth", "gptq", *["rotate"] * rotates]):
        assert_same(model, q, {"input_ids": texts(2, 12, seed=9)})


@pytest.mark.parametrize("steps", [["smooth"], ["rotate", "smooth"]], ids=str)
def test_zero_and_negative_gains(steps, llama, assert_same):
    model = harden(llama)
    for name, gain in model.named_parameters():
        if "norm" in name:
            gain[[0, 13]], gain[14] = 0, -1
    for q in stages(model, wrapq.Recipe(steps=steps), texts(), steps):
        assert_same(model, q, {"input_ids": texts(2, 12, seed=9)})


def test_cache_with_rotated_keys_and_values(tiny_model, sqnr):
    model, ids = harden(tiny_model), texts(2, 16, seed=9)
    for q in stages(model, wrapq.Recipe(kv_cache="uint8"), texts(), ["rotate", "smooth"]):
        cache, logits = None, []
        for piece in ids.split([7, 1, 5, 3], dim=1):
            outputs = q(piece, cache=cache, use_cache=True)
            cache = outputs.cache
            logits.append(outputs.logits)
        assert sqnr(model(ids).logits, torch.cat(logits, 1)) > SAME_DB


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("preset", ["w8a8", "w4a16"])
def test_half_types_lose_little_more_than_their_own_precision(preset, dtype, make_model, sqnr, assert_same):
    model, exact, ids = (
        harden(make_model()).to(dtype),
        harden(make_model()).to(dtype).float(),
        texts(4, 12, seed=9),
    )
    own_db = sqnr(exact(ids).logits, model(ids).logits)
    for q in stages(model, preset, texts(), ["rotate", "smooth"]):
        assert_same(model, q, {"input_ids": ids}, own_db - 12)


@pytest.mark.parametrize("step", ["smooth", "hadamard", "gptq", "all"])
def test_a_decoder_layer_alone(tiny_model, step, sqnr):
    decoder = harden(tiny_model).get_decoder()
    hidden = decoder.embed_tokens(texts(9))
    expected = tiny_model(texts(9)[8:], output_hidden_states=True).hidden_states[1]
    recipe, steps = ("npu", ["smooth", "gptq"]) if step == "all" else (wrapq.Recipe(steps=[step]), [step])
    for q in stages(decoder.layers[0], recipe, hidden[:8].split(1), steps):
        assert sqnr(expected, q(hidden[8:])) > SAME_DB


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("step", ["smooth", "hadamard", "gptq", "correct_bias", "all"])
def test_a_plain_mlp(step, bias, sqnr):
    # Wide enough for a mix to earn its operations.
    model, (x, *data) = mlp(128, bias), [features(width=128, seed=seed) for seed in (99, *range(8))]
    steps = ["smooth", "hadamard", "gptq"] if step == "all" else [step]
    recipe = wrapq.Recipe(steps=steps, **({} if step in {*TRANSFORMS, "all"} else COARSE))
    for q in stages(model, recipe, data, steps):
        assert sqnr(model(x), q(x)) > SAME_DB
        assert sqnr(model(x[0]), q(x[0])) > SAME_DB
    if "smooth" in steps:
        assert "centred" in notes(q, "smooth")["0"].detail
