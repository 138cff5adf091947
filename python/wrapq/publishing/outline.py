"""What the checks need to know of a source file, without holding on to its weights."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

import wrapq
from wrapq import _C
from wrapq.data.inputs import GraphInput

# These hand on the values of their first input.
_MOVES = {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
# What follows these differs between two sound files, in values or in length.
_UNSTEADY = ("Random", "Bernoulli", "Multinomial", "NonMaxSuppression")


@dataclass(frozen=True)
class Outline:
    # The model's file, and then its external data.
    files: list[Path]
    inputs: Sequence[GraphInput]
    op_types: set[str]
    # For an input that indexes tables, the rows of the smallest.
    table_rows: dict[str, int]
    unsteady_outputs: set[str]
    # Why it is no float32 model to make variants of.
    reduced: str | None


def outline_of(file: Path) -> Outline:
    files, inputs = _files_and_inputs(file)
    graph = onnx.load(file, format="protobuf", load_external_data=False).graph
    nodes = list(_nodes_in(graph))
    constants = _constants(graph, nodes)
    elements: Counter[int] = Counter()
    for tensor in constants.values():
        elements[tensor.data_type] += math.prod(tensor.dims)
    is_quantized = any(_C.is_quantized_op(node.op_type) for node in nodes)
    halves = elements[onnx.TensorProto.FLOAT16] + elements[onnx.TensorProto.BFLOAT16]
    is_half = halves > elements[onnx.TensorProto.FLOAT]
    return Outline(
        files=files,
        inputs=inputs,
        op_types={node.op_type for node in nodes},
        table_rows=_table_rows([given.name for given in inputs], nodes, constants),
        unsteady_outputs=_unsteady_values(nodes) & {output.name for output in graph.output},
        reduced="it is already quantized"
        if is_quantized
        else "it is already in 16 bits"
        if is_half
        else None,
    )


def _files_and_inputs(file: Path) -> tuple[list[Path], Sequence[GraphInput]]:
    """The library's reader comes first, since it says best what is wrong with a file."""
    model = wrapq.OnnxModel(file)
    return model.files, model.inputs


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _nodes_in(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """A node comes after those of its subgraphs."""
    for node in graph.node:
        for subgraph in _subgraphs(node):
            yield from _nodes_in(subgraph)
        yield node


def _constants(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> dict[str, onnx.TensorProto]:
    graphs = [graph, *(subgraph for node in nodes for subgraph in _subgraphs(node))]
    return {tensor.name: tensor for part in graphs for tensor in part.initializer} | {
        node.output[0]: node.attribute[0].t for node in nodes if node.op_type == "Constant"
    }


def _table_rows(
    inputs: list[str], nodes: list[onnx.NodeProto], constants: dict[str, onnx.TensorProto]
) -> dict[str, int]:
    origins = {name: name for name in (*inputs, *constants)}
    rows: dict[str, int] = {}
    for node in nodes:
        if node.op_type in _MOVES and node.input[0] in origins:
            origins[node.output[0]] = origins[node.input[0]]
        elif node.op_type == "Gather":
            table, index = (origins.get(name, "") for name in node.input)
            if index in inputs and table in constants and constants[table].dims:
                axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
                size = constants[table].dims[axis % len(constants[table].dims)]
                rows[index] = min(size, rows.get(index, size))
    return rows


def _unsteady_values(nodes: list[onnx.NodeProto]) -> set[str]:
    values: set[str] = set()
    for node in nodes:
        inner = [output.name for subgraph in _subgraphs(node) for output in subgraph.output]
        if node.op_type.startswith(_UNSTEADY) or not values.isdisjoint([*node.input, *inner]):
            values.update(filter(None, node.output))
    return values
