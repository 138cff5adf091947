"""TextConfig must read a config.json as transformers does, whatever it leaves out."""

import copy
import json

import pytest
import torch
import transformers

import wrapq

SMALL = {"hidden_size": 512, "num_attention_heads": 64, "num_hidden_layers": 3}
SLIDING = {"use_sliding_window": True, "sliding_window": 5}
YARN = {"rope_type": "yarn", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 2.0, "high_freq_factor": 3.0}
COMMON = [
    {},
    {"num_key_value_heads": 4, "head_dim": 16, "attention_bias": True, "mlp_bias": True},
    {"rope_theta": 123.0, "rope_scaling": {"type": "linear", "factor": 2.0}, "rms_norm_eps": 0.01},
    {"rope_theta": 123.0, "rope_parameters": {**YARN, "rope_theta": 77.0}},
    {"rope_scaling": {**YARN, "mscale": 2.0, "mscale_all_dim": 0.5, "beta_fast": 16}},
    {"rope_scaling": {**LLAMA3, "original_max_position_embeddings": 64}},
    {"rope_scaling": LLAMA3, "original_max_position_embeddings": 32},
]
CASES = [
    *[(kind, keys) for kind in ["llama", "mistral", "qwen2", "qwen3", "qwen3_vl"] for keys in COMMON],
    ("mistral", {"sliding_window": None}),
    ("qwen2", {"sliding_window": 5, "max_window_layers": 0, "num_key_value_heads": None}),
    ("qwen2", {"use_sliding_window": True, "num_hidden_layers": 30}),
    ("qwen3", {**SLIDING, "max_window_layers": 1}),
    ("qwen3", {**SLIDING, "layer_types": ["sliding_attention", "full_attention", "full_attention"]}),
    ("qwen3_vl", {"rope_scaling": {"mrope_section": [2, 1, 1], "mrope_interleaved": True}}),
]


def facts_of(config):
    """What a model that transformers builds from `config` really holds."""
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    attention, mlp = model.layers[0].self_attn, model.layers[0].mlp
    window = getattr(config, "sliding_window", None)
    return {
        "vocab_size": model.embed_tokens.num_embeddings,
        "intermediate_size": mlp.up_proj.out_features,
        "head_dim": attention.head_dim,
        "kv_heads": attention.k_proj.out_features // attention.head_dim,
        "max_positions": config.max_position_embeddings,
        "norm_epsilon": model.norm.variance_epsilon,
        "qkv_bias": attention.q_proj.bias is not None,
        "output_bias": attention.o_proj.bias is not None,
        "mlp_bias": mlp.up_proj.bias is not None,
        "qk_norm": hasattr(attention, "q_norm"),
        "windows": [getattr(layer.self_attn, "sliding_window", window) or 0 for layer in model.layers],
        "bos_token": getattr(config, "bos_token_id", None),
    }, {
        "theta": config.rope_parameters["rope_theta"],
        "factor": config.rope_parameters.get("factor", 1),
        "original_length": config.rope_parameters.get("original_max_position_embeddings", 0),
        "low_frequency_factor": config.rope_parameters.get("low_freq_factor", 1),
        "beta_fast": config.rope_parameters.get("beta_fast", 32),
        "attention_factor": pytest.approx(model.rotary_emb.attention_scaling),
        "sections": getattr(model.rotary_emb, "mrope_section", []),
    }


@pytest.mark.parametrize(("kind", "keys"), CASES)
def test_sparse_and_saved_configs_match_transformers(kind, keys):
    keys = {"text_config": SMALL | keys} if kind == "qwen3_vl" else SMALL | keys
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(keys))
    text_config = config.get_text_config()
    facts, rope = facts_of(text_config)
    for text in [
        json.dumps({"model_type": kind, **keys}),
        config.to_json_string(),
        config.to_json_string(use_diff=False),
        text_config.to_json_string(use_diff=False),
    ]:
        read = wrapq.TextConfig.from_json(text)
        assert {name: getattr(read, name) for name in facts} == facts
        assert {name: getattr(read.rope, name) for name in rope} == rope
