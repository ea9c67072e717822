"""A small way to write ONNX graphs as expressions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

BOOL, DOUBLE, FLOAT = TensorProto.BOOL, TensorProto.DOUBLE, TensorProto.FLOAT
INT32, INT64, STRING = TensorProto.INT32, TensorProto.INT64, TensorProto.STRING
OPSETS = {"": 20, "ai.onnx.ml": 4, "com.microsoft": 1}
_DOMAINS = {"LabelEncoder": "ai.onnx.ml", "Tokenizer": "com.microsoft"}


def _operator(name: str) -> Callable[["Value", object], "Value"]:
    return lambda value, other: value.graph.op(name, value, other)


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a graph. Beside it, a Python float is a double and an int is an int64."""

    graph: "OnnxGraph"
    name: str

    __add__, __sub__, __mul__ = _operator("Add"), _operator("Sub"), _operator("Mul")
    __truediv__, __mod__, __matmul__ = _operator("Div"), _operator("Mod"), _operator("MatMul")
    __and__, __or__, __lt__ = _operator("And"), _operator("Or"), _operator("Less")
    __ge__, equals, joined = map(_operator, ("GreaterOrEqual", "Equal", "StringConcat"))

    def __invert__(self) -> "Value":
        return self.op("Not")

    def op(self, operator: str, *others: object, **attributes: Any) -> "Value":
        return self.graph.op(operator, self, *others, **attributes)

    def cast(self, to: int) -> "Value":
        return self.op("Cast", to=to)

    def where(self, chosen: object, otherwise: object) -> "Value":
        return self.op("Where", chosen, otherwise)

    def pick(self, table: object) -> "Value":
        """The rows of `table` that these indices name."""
        return self.graph.op("Gather", table, self)

    def column(self, number: int) -> "Value":
        return self.op("Gather", number, axis=1)

    def any(self) -> "Value":
        """Over each row."""
        return self.cast(INT32).op("ReduceMax", [1], keepdims=0).cast(BOOL)

    def matches(self, pattern: str) -> "Value":
        return self.op("RegexFullMatch", pattern=f"(?s){pattern}")

    def tokens(self, pattern: str) -> "Value":
        """[texts, most matches], padded with empty texts."""
        return self.op("Tokenizer", tokenexp=f"(?s){pattern}", mark=0, mincharnum=1, pad_value="")

    def first(self, pattern: str) -> "Value":
        """Each text's first match, or an empty text."""
        tokens = self.tokens(pattern)  # which has no column if nothing matches
        return tokens.graph.op("Concat", tokens, self.blank(), axis=1).column(0)

    def blank(self) -> "Value":
        return self.graph.op("Expand", "", self.op("Shape")).op("Unsqueeze", [1])

    def look_up(self, table: Mapping[str, str] | Mapping[str, int], default: str | int) -> "Value":
        kind = "string" if isinstance(default, str) else "int64"
        table = table or {"": default}  # type: ignore[assignment]
        values = {f"values_{kind}s": list(table.values()), f"default_{kind}": default}
        return self.op("LabelEncoder", keys_strings=list(table), **values)

    def fold(
        self, start: "Value", kind: int, step: Callable[["Value", "Value"], "Value"]
    ) -> "Value":
        """Applies `step` to the result so far and each column in turn. Both are of this `kind`."""
        # Not a Scan: it reuses buffers, and ONNX Runtime's StringConcat appends to what they hold.
        body = OnnxGraph(self.graph.names)
        column = body.op("Gather", self, body.input(INT64, []), axis=1)
        goes_on = body.input(BOOL, []).op("Identity")
        result = step(body.input(kind, [None]), column)
        steps = body.finish([(goes_on, BOOL, []), (result, kind, [None])])
        return self.op("Shape").op("Gather", 1).op("Loop", True, start, body=steps)


class OnnxGraph:
    """Nodes in order. `names` gives unused names, and a subgraph shares its parent's."""

    def __init__(self, names: Iterator[str]) -> None:
        self.names = names
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._constants: list[TensorProto] = []

    def input(self, kind: int, shape: Sequence[str | int | None], name: str = "") -> Value:
        self._inputs.append(helper.make_tensor_value_info(name or next(self.names), kind, shape))
        return Value(self, self._inputs[-1].name)

    def op(self, operator: str, *inputs: object, **attributes: Any) -> Value:
        return self.ops(operator, inputs, [next(self.names)], **attributes)[0]

    def ops(
        self, operator: str, inputs: Sequence[object], outputs: Sequence[str], **attributes: Any
    ) -> list[Value]:
        """A node with named outputs. An input that is no Value is a constant, or None if absent."""
        given = ["" if each is None else self._name(each) for each in inputs]
        domain = _DOMAINS.get(operator, "")
        self._nodes.append(helper.make_node(operator, given, outputs, domain=domain, **attributes))
        return [Value(self, name) for name in outputs]

    def finish(
        self, outputs: Sequence[tuple[Value, int, Sequence[str | int | None]]]
    ) -> onnx.GraphProto:
        described = [helper.make_tensor_value_info(v.name, *form) for v, *form in outputs]  # type: ignore[arg-type]
        name = next(self.names)
        return helper.make_graph(self._nodes, name, self._inputs, described, self._constants)

    def _name(self, value: object) -> str:
        if isinstance(value, Value):
            return value.name
        array = np.array(value, object if isinstance(value, str) else None)
        self._constants.append(numpy_helper.from_array(array, next(self.names)))
        return self._constants[-1].name
