"""A checkpoint of any size, with random weights."""

import json
from pathlib import Path
from typing import NamedTuple

import torch

import wrapq


class Sizes(NamedTuple):
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int


def write_random_llama(folder: Path, sizes: Sizes, layers: int) -> None:
    hidden, intermediate = sizes.hidden, sizes.intermediate
    config = {
        "model_type": "llama",
        "vocab_size": sizes.vocabulary,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "tie_word_embeddings": True,
    }
    keys = hidden // sizes.heads * sizes.kv_heads
    in_layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (intermediate, hidden),
        "mlp.up_proj": (intermediate, hidden),
        "mlp.down_proj": (hidden, intermediate),
    }

    def random(*shape: int) -> torch.Tensor:
        # Uneven gains make outlier channels, which give the steps something to do.
        values = torch.randn(shape)
        return (values.exp() / 3 if len(shape) == 1 else values / shape[1] ** 0.5).bfloat16()

    tensors = {
        "model.embed_tokens.weight": random(sizes.vocabulary, hidden),
        "model.norm.weight": random(hidden),
    }
    for name, shape in in_layer.items():
        # The layers are alike, so that a large model takes no memory here.
        tensors |= dict.fromkeys(
            (f"model.layers.{index}.{name}.weight" for index in range(layers)), random(*shape)
        )
    (folder / "config.json").write_text(json.dumps(config))
    wrapq.write_safetensors(folder / "model.safetensors", wrapq.Safetensors(tensors))
