from functools import partial
from typing import Any

import torch
import transformers
from compressed_tensors.quantization import QuantizationArgs, fake_quantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp, generate_gparam
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.transform import SpinQuantModifier
from tools.language import MODEL, float_model, logits_of, windows_of, with_perplexity
from tools.worker import Results, activations, measured, repeated, serve, with_sqnr

INTEGERS = {"type": "int", "symmetric": True}
SCHEMES = {
    "w8a8": {
        "weights": INTEGERS | {"num_bits": 8, "strategy": "channel"},
        "input_activations": INTEGERS | {"num_bits": 8, "strategy": "tensor"},
    },
    "w4a16": {
        "weights": INTEGERS | {"num_bits": 4, "strategy": "group", "group_size": 64, "observer": "mse"}
    },
}


def blocks() -> Results:
    x = torch.from_numpy(activations()).flatten(0, 1)

    def rounded(arguments: Any, whole: torch.Tensor | None) -> torch.Tensor:
        scale, zero_point = compute_dynamic_scales_and_zp(x, arguments, module=None, global_scale=whole)
        return fake_quantize(x, scale, zero_point, arguments, global_scale=whole)

    jobs = {
        "int4": partial(
            rounded, QuantizationArgs(num_bits=4, strategy="group", group_size=64, dynamic=True), None
        )
    }
    for name in ("nvfp4", "mxfp4", "mxfp8"):
        whole = generate_gparam(x.min(), x.max()) if name == "nvfp4" else None
        jobs[name] = partial(rounded, preset_name_to_scheme(name.upper(), []).input_activations, whole)
    return {name: with_sqnr(repeated(job), x.numpy(), job().numpy()) for name, job in jobs.items()}


def with_steps(preset: str, text: str, other_text: str) -> Results:
    """Its most accurate recipe: rotations, and then GPTQ."""
    model, tokenizer = float_model(use_cache=False), transformers.AutoTokenizer.from_pretrained(MODEL)
    loader = torch.utils.data.DataLoader([{"input_ids": ids[0]} for ids in windows_of(text)])
    recipe = [
        SpinQuantModifier(rotations=["R1", "R2", "R4"], transform_block_size=64),
        GPTQModifier(config_groups={"all": {"targets": ["Linear"], **SCHEMES[preset]}}, ignore=["lm_head"]),
    ]
    with measured() as result:
        oneshot(model=model, processor=tokenizer, recipe=recipe, dataset=loader)
    return {"steps": with_perplexity(result, partial(logits_of, model), other_text)}


serve(blocks, with_steps)
