from tico.quantization import convert, prepare
from tico.quantization.config import PTQConfig, affine, no_quant
from tico.quantization.wrapq.dtypes import DType
from tools.language import LENGTH, float_model, logits_of, passes, windows_of
from tools.worker import Results, serve

ENDS = [
    "model.embed_tokens.weight",
    "model.embed_tokens.act_out",
    "lm_head.weight",
    "lm_head.act_in",
    "lm_head.act_out",
]


def simulate(text: str, lengths: list[int]) -> Results:
    windows = windows_of(text)
    config = PTQConfig(
        activation=affine(DType.int(16)),
        overrides={site: no_quant() for site in ENDS},
        model_args={"profile": "reference_eval"},
    )
    # Every layer keeps square masks of this size.
    model = prepare(float_model(max_position_embeddings=LENGTH, use_cache=False), config)
    logits_of(model, windows[0])
    return passes(convert(model), windows, lengths)


serve(simulate)
