"""What became of each node, as the finished file and the runtime tell it."""

import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import wrapq
from wrapq.speed import Kernel

Row = dict[str, Any]

ROLES = ("activation", "weights", "bias")


def stored_nodes(file: Path) -> list[Row]:
    """The quantized nodes of a file, with the type of each role, or "" where that is float."""
    return [
        {"name": node.name, "op_type": node.op_type} | {role: getattr(node, role) for role in ROLES}
        for node in wrapq.quantized_nodes(file)
    ]


def counts_by_op(nodes: Iterable[Row]) -> dict[str, dict[str, Counter[str]]]:
    """For each op type and role, how many nodes have each type."""
    counts: dict[str, dict[str, Counter[str]]] = {}
    for node in nodes:
        roles = counts.setdefault(node["op_type"], {role: Counter() for role in ROLES})
        for role in ROLES:
            roles[role].update([node[role]] if node[role] else [])
    return counts


def count_rows(counts: dict[str, dict[str, Counter[str]]]) -> list[list[str]]:
    """A table with its header. A cell reads `INT8(60)`."""
    return [["Op Type", *map(str.title, ROLES)]] + [
        [op_type, *(" ".join(f"{kind}({number})" for kind, number in roles[role].items()) for role in ROLES)]
        for op_type, roles in counts.items()
    ]


def explained_nodes(
    stored: list[Row], model: wrapq.OnnxModel, verdict: wrapq.Verdict | None, kernels: list[Kernel]
) -> list[Row]:
    """Adds the nodes that were left in float, and gives each node its reason, its errors and its kernel."""
    planned = {node.name: node for node in model.nodes()}
    names = {node["name"] for node in stored}
    left = [
        {"name": name, "op_type": node.op_type} | dict.fromkeys(ROLES, "")
        for name, node in planned.items()
        if name not in names
    ]
    quantizers = wrapq.quantizers(model)
    errors = {} if verdict is None else {tensor.name: tensor for tensor in verdict.tensors}
    kernel_of = {kernel.origin(): kernel.op_type for kernel in kernels}

    def explained(row: Row) -> Row:
        node = planned.get(row["name"])
        # A shared quantizer is measured once, under its first name.
        own = [quantizers[site].name for site in (node.quantizers if node else ()) if site in quantizers]
        tensors = [errors[name] for name in own if name in errors]
        return row | {
            "float_reason": (node.float_reason if node else "") or None,
            "sqnr_db": finite_or_none(min((tensor.sqnr_db for tensor in tensors), default=math.nan)),
            "tensors": [
                {"name": tensor.name, "format": tensor.format, "sqnr_db": finite_or_none(tensor.sqnr_db)}
                for tensor in tensors
            ],
            "kernel": kernel_of.get(row["name"]),
        }

    return [explained(row) for row in (*stored, *left)]


def kernel_counts(kernels: Iterable[Kernel]) -> dict[str, dict[str, int]]:
    """For each provider, how many nodes run on each kernel."""
    counts: dict[str, Counter[str]] = {}
    for kernel in kernels:
        counts.setdefault(kernel.provider, Counter())[kernel.op_type] += 1
    return {provider: dict(ops.most_common()) for provider, ops in counts.items()}


def finite_or_none(value: float) -> float | None:
    """JSON has no other numbers."""
    return value if math.isfinite(value) else None
