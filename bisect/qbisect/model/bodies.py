"""The bodies of If, Loop and Scan nodes, in a form in which their layers are handled like any others.

Each tensor has a name that is unique in the whole model, and each constant lies in the main graph.
"""

from itertools import count

import onnx
from onnx import helper

from qbisect.model.graphs import replace_nodes
from qbisect_workers.graph.subgraphs import all_graphs, bodies, reads, rename


def open_bodies(graph: onnx.GraphProto) -> None:
    taken = _defined(graph)
    _name_apart(graph, taken)
    constants = []
    for body in all_graphs(graph)[1:]:  # the innermost first, as changing a graph copies its nodes
        body.ClearField("value_info")
        fed = {value.name for value in body.input}
        if not fed.isdisjoint(tensor.name for tensor in body.initializer):  # old files list their constants there
            continue
        graph.initializer.extend(body.initializer)
        body.ClearField("initializer")
        constants += [node for node in body.node if node.op_type == "Constant"]
        nodes = [node for node in body.node if node.op_type != "Constant"]
        own = fed | {name for node in nodes for name in node.output}
        for index, value in enumerate(body.output):
            if value.name not in own:  # a body cannot give an outer tensor as it is
                nodes.append(helper.make_node("Identity", [value.name], [_fresh(f"{value.name}_{index}", taken)]))
                value.name = nodes[-1].output[0]
        replace_nodes(body, nodes)
    if constants:
        replace_nodes(graph, [*constants, *graph.node])


def close_bodies(graph: onnx.GraphProto) -> None:
    """For a model that is to be run: each constant goes back into the bodies that read it, unless that copies much.

    ONNX Runtime fails on some fusions whose constants lie outside.
    """
    if not (inner := [body for node in graph.node for body in bodies(node)]):
        return
    needed = {name for node in graph.node for name in node.input} | {v.name for v in (*graph.input, *graph.output)}
    read = [{name for node in body.node for name in reads(node)} for body in inner]
    for index in reversed(range(len(graph.initializer))):
        tensor = graph.initializer[index]
        readers = [body for body, names in zip(inner, read, strict=True) if tensor.name in names]
        if tensor.name not in needed and (len(readers) == 1 or len(tensor.dims) < 2):
            for body in readers:
                body.initializer.append(tensor)
            del graph.initializer[index]
    for body in inner:
        close_bodies(body)


def _name_apart(graph: onnx.GraphProto, taken: set[str]) -> None:
    """The two branches of a merged decoder use the same names. A model and its int8 version get the same new ones."""
    for node in graph.node:
        held = sorted((each for each in node.attribute if each.type == each.GRAPH), key=lambda each: each.name)
        for body in (attribute.g for attribute in held):
            rename(body, {name: _fresh(name, taken) for name in sorted(_defined(body))})
            _name_apart(body, taken)


def _defined(graph: onnx.GraphProto) -> set[str]:
    given = {value.name for value in (*graph.input, *graph.initializer)}
    return given | {name for node in graph.node for name in node.output if name}


def _fresh(name: str, taken: set[str]) -> str:
    new = next(new for index in count(1) if (new := f"{name}#{index}" if index > 1 else name) not in taken)
    taken.add(new)
    return new
