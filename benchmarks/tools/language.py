"""The language model that every tool works on, and its text."""

import math
from pathlib import Path
from typing import Any

import torch
import transformers
from tools.worker import Measurement, Results, repeated
from torch import Tensor

MODEL = "HuggingFaceTB/SmolLM2-135M"
WINDOWS, LENGTH = 16, 512


def float_model(**settings: Any) -> Any:
    torch.set_grad_enabled(False)
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, **settings)


def windows_of(text: str | Path, model: str = MODEL) -> list[Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    ids = tokenizer(Path(text).read_text(encoding="utf-8"), add_special_tokens=False, verbose=False)[
        "input_ids"
    ]
    return list(torch.tensor(ids[: WINDOWS * LENGTH]).view(WINDOWS, 1, LENGTH))


def logits_of(model: Any, ids: Tensor) -> Tensor:
    return model(input_ids=ids, use_cache=False).logits


def with_perplexity(measurement: Measurement, forward: Any, text: str) -> Measurement:
    losses = [torch.nn.functional.cross_entropy(forward(ids)[0, :-1], ids[0, 1:]) for ids in windows_of(text)]
    return measurement | {"accuracy": f"perplexity {math.exp(sum(losses) / WINDOWS):.2f}"}


def passes(model: Any, windows: list[Tensor], lengths: list[int]) -> Results:
    ids = torch.cat(windows, 1)
    return {
        str(length): repeated(lambda n=length: logits_of(model, ids[:, :n]), 5 if length <= LENGTH else 1)
        for length in lengths
    }


def generating(model: Any, windows: list[Tensor]) -> Measurement:
    """32 tokens after a prompt of 16."""
    options = {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False, "pad_token_id": 0}
    return repeated(lambda: model.generate(windows[0][:, :16], **options), 3)
