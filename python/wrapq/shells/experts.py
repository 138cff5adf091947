"""transformers' mixtures of experts, which keep all experts' weights in one tensor for each projection."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from wrapq.shells.base import uncompiled
from wrapq.shells.binding import Slice
from wrapq.shells.layers import QuantLinearPart

# What transformers sets on every module that its interchangeable expert kernels can run.
_INTERFACE = ("has_gate", "has_bias", "is_transposed", "_apply_gate")


def _projections(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def is_fused_experts(module: nn.Module) -> bool:
    if not all(hasattr(module, name) for name in _INTERFACE) or "forward" in vars(module):
        return False
    weights = [module._parameters.get(name) for name in _projections(module)]
    return all(weight is not None and weight.dim() == 3 for weight in weights)


def split_experts(experts: Any) -> None:
    """Gives it a child for each expert, such as `3`, whose layers are over the parameters as they are."""
    for index in range(len(experts.down_proj)):
        expert = nn.ModuleDict()
        for name in _projections(experts):
            weight = Slice(name, index, experts.is_transposed)
            bias = Slice(f"{name}_bias", index) if experts.has_bias else None
            expert[name] = QuantLinearPart(experts._parameters, weight, bias)
        experts.add_module(str(index), expert)
    vars(experts)["forward"] = partial(_run_experts, experts)


@uncompiled
def _run_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    total = torch.zeros_like(hidden_states)
    for index in range(len(experts.down_proj)):
        tokens, ranks = torch.where(top_k_index == index)
        # In an export the count is not known, and every expert must be in the file.
        if not torch.compiler.is_exporting() and len(tokens) == 0:
            continue
        up, down = experts._modules[str(index)].values()
        inner = up(hidden_states.index_select(0, tokens))
        output = down(experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner))
        if getattr(experts, "has_post_expert_norm", False):
            output = experts._apply_post_expert_norm(output, torch.full_like(tokens, index))
        total = total.index_add(0, tokens, (output * top_k_weights[tokens, ranks, None]).to(total.dtype))
    return total
