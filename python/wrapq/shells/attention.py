"""`nn.MultiheadAttention`, whose own code reads its weights without calling a layer."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wrapq.shells.binding import Slice
from wrapq.shells.layers import QuantLinear, QuantLinearPart, stores_weight
from wrapq.shells.redirection import redirect

_PROJECTIONS = ("q_proj", "k_proj", "v_proj")
_SIGNATURE = inspect.signature(F.multi_head_attention_forward)


def is_plain_attention(module: nn.Module) -> bool:
    if not isinstance(module, nn.MultiheadAttention) or any(hasattr(module, name) for name in _PROJECTIONS):
        return False
    names = ("in_proj_weight", "in_proj_bias", *(f"{name}_weight" for name in _PROJECTIONS))
    is_stored = all(getattr(module, name) is module._parameters.get(name) for name in names)
    return is_stored and isinstance(module.out_proj, nn.Linear) and stores_weight(module.out_proj)


def split_attention(attention: Any) -> None:
    """Gives it the layers `q_proj`, `k_proj` and `v_proj`, over its parameters as they are."""
    width = attention.embed_dim
    for index, name in enumerate(_PROJECTIONS):
        rows = range(index * width, (index + 1) * width)
        is_packed = attention.in_proj_weight is not None
        weight = Slice("in_proj_weight", rows) if is_packed else Slice(f"{name}_weight")
        attention.add_module(
            name, QuantLinearPart(attention._parameters, weight, Slice("in_proj_bias", rows))
        )
    attention.out_proj = QuantLinear(attention._modules.pop("out_proj"))
    redirect(attention, _to_projections)


def leave_fast_path(module: nn.Module) -> None:
    """In evaluation, torch's encoder would run one fused kernel on its layers' float weights."""
    if isinstance(module, nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0
    if isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False


def _to_projections(attention: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function is not F.multi_head_attention_forward:
        return None
    bound = _SIGNATURE.bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    is_own = given["out_proj_weight"] is attention.out_proj.weight and all(
        given[name] is getattr(attention, name)
        for name in ("in_proj_weight", "in_proj_bias", "q_proj_weight")
    )
    return _attend(attention, **given) if is_own and given["static_k"] is given["static_v"] is None else None


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.is_floating_point():
        return mask.to(like.dtype)
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -torch.inf)


def _attend(
    attention: Any, query: Tensor, key: Tensor, value: Tensor, **given: Any
) -> tuple[Tensor, Tensor | None]:
    """Takes and gives [length, batch, width], or [length, width]. The layers see the batch first."""
    is_batched, heads = query.dim() == 3, given["num_heads"]
    # Inputs that are one tensor stay one, so that their layers come to share a quantizer.
    inputs = {id(x): x.transpose(0, 1) if is_batched else x.unsqueeze(0) for x in (query, key, value)}
    q, k, v = (
        getattr(attention, name)(inputs[id(x)])
        for name, x in zip(_PROJECTIONS, (query, key, value), strict=True)
    )
    keys = k.size(1)
    if given["bias_k"] is not None:
        k, v = (
            torch.cat([x, given[name].expand(x.size(0), 1, -1)], 1)
            for x, name in ((k, "bias_k"), (v, "bias_v"))
        )
    if given["add_zero_attn"]:
        k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
    added_keys = (given["bias_k"] is not None) + given["add_zero_attn"]

    mask = given["attn_mask"]
    if mask is None and given["is_causal"]:
        raise RuntimeError("Need attn_mask if specifying the is_causal hint.")
    if mask is not None:
        mask = _additive(mask, q).unflatten(0, (-1, heads)) if mask.dim() == 3 else _additive(mask, q)
    if given["key_padding_mask"] is not None:
        padding = _additive(given["key_padding_mask"], q).reshape(-1, 1, 1, keys)
        mask = padding if mask is None else mask + padding
    if mask is not None and added_keys:
        mask = F.pad(mask, (0, added_keys))

    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    dropout = given["dropout_p"] if given["training"] else 0.0
    weights = None
    if given["need_weights"]:
        scores = (q * q.size(-1) ** -0.5) @ k.mT
        weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout, dropout > 0)
        mixed = weights @ v
        weights = weights.mean(1) if given["average_attn_weights"] else weights
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout)
    output = attention.out_proj(mixed.transpose(1, 2).flatten(2))
    if is_batched:
        return output.transpose(0, 1), weights
    return output.squeeze(0), None if weights is None else weights.squeeze(0)
