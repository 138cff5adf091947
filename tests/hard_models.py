"""Tiny models with what makes real ones hard to quantize, and what tests of steps ask about them."""

import torch
from torch import nn

import wrapq

FIRST_TOKEN = 1
PRESETS = ["w8a8", "w8a16", "w4a16", "w4a8", "npu", "fp8"]


@torch.no_grad()
def harden(model):
    """Gives a transformers model outlier channels, offsets and a massive first token, in place."""
    decoder = model.get_decoder()
    table = decoder.embed_tokens.weight
    table.normal_(generator=torch.Generator().manual_seed(0))
    table[:, 3] = table[:, 3] * 3 + 8
    table[:, 40] /= 12
    table[:, 9] = 0
    table[FIRST_TOKEN, 9] = 60
    for layer in decoder.layers:
        attention, mlp = layer.self_attn, layer.mlp
        for norm, readers in (
            (layer.input_layernorm, [attention.q_proj, attention.k_proj, attention.v_proj]),
            (layer.post_attention_layernorm, [mlp.gate_proj, mlp.up_proj]),
        ):
            norm.weight[[5, 20]] *= 30
            for reader in readers:
                reader.weight[:, [5, 20]] /= 30
                reader.weight[:, 40] *= 12
        attention.o_proj.weight[40] /= 12
        mlp.down_proj.weight[40] /= 12
        mlp.up_proj.weight[[7, 30]] *= 30
        mlp.down_proj.weight[:, [7, 30]] /= 30
        attention.v_proj.weight[2 :: attention.head_dim] *= 3
        attention.o_proj.weight[:, 2 :: attention.head_dim] /= 3
    first = decoder.layers[0]
    first.self_attn.o_proj.weight[9] = 0
    first.mlp.gate_proj.weight[11, 9] = first.mlp.up_proj.weight[11, 9] = 1.5
    return model


def texts(count=8, length=32, seed=0):
    """Token ids, each row starting with the massive token."""
    ids = torch.randint(4, 124, (count, length), generator=torch.Generator().manual_seed(seed))
    ids[:, 0] = FIRST_TOKEN
    return ids


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def linear(inputs=64, outputs=128, bias=True, seed=100):
    layer = nn.utils.skip_init(nn.Linear, inputs, outputs, bias)
    layer.weight.copy_(normal(outputs, inputs, seed=seed) / inputs**0.5)
    if bias:
        layer.bias.copy_(normal(outputs, seed=seed + 1) / 5)
    return layer


@torch.no_grad()
def mlp(width=64, bias=True):
    """Its first layer suits `features`, and its second has outlier channels of its own."""
    first, second = linear(width, 2 * width, bias), linear(2 * width, 2 * width, bias, seed=102)
    first.weight[:, 5] /= 40
    first.weight[[7, 30]] *= 30
    second.weight[:, [7, 30]] /= 30
    return nn.Sequential(first, nn.GELU(), second)


def features(rows=128, width=64, seed=0):
    """Correlated rows with an outlier channel, large offsets and spikes in any channel."""
    x = correlated(rows, width, seed)
    x[torch.arange(rows), normal(rows, width, seed=seed + 500).argmax(1)] += 12
    x[:, 5] *= 40
    return x + 12 * normal(width, seed=1000)


def correlated(rows, width=64, seed=0):
    """Rows that lie close to a few directions, so that one column can make up for another's error."""
    return (
        normal(rows, 8, seed=seed) @ normal(8, width, seed=1001) / 3
        + normal(rows, width, seed=seed + 700) / 5
    )


def batches(make, count=8, **options):
    return [make(seed=seed, **options) for seed in range(count)]


def with_image(model, ids):
    """One image of 4 x 6 patches, which merge into 6 tokens."""
    config = model.config
    ids = ids[:1].clone()
    ids[0, 2], ids[0, 3:9], ids[0, 9] = (
        config.vision_start_token_id,
        config.image_token_id,
        config.vision_end_token_id,
    )
    return {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "mm_token_type_ids": (ids == config.image_token_id).int(),
        "pixel_values": normal(24, 12),
        "image_grid_thw": torch.tensor([[1, 4, 6]]),
    }


def calibrated(model, recipe, data, **options):
    prepared = wrapq.prepare(model, recipe)
    wrapq.calibrate(prepared, data, **options)
    return prepared


def without_rounding(model):
    for quantizer in wrapq.quantizers(model).values():
        quantizer.enabled = False
    return model


def notes(model, step):
    return {note.place: note for note in wrapq.step_notes(model) if note.step == step}


def applied(model):
    """The steps that changed anything."""
    return {note.step for note in wrapq.step_notes(model) if note.applied}


def outcome(model):
    """All that calibration decided for a converted model, in a form that compares exactly."""
    rounding = {
        name: [
            part.float().tolist() for part in (q.scale, q.zero_point, *([q.codes()] if q.has_codes else []))
        ]
        for name, q in wrapq.quantizers(model).items()
    }
    return rounding, [(n.step, n.place, n.applied, n.detail, n.error_after) for n in wrapq.step_notes(model)]
