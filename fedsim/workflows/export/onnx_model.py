"""A table model as one ONNX graph, from raw columns to predictions, in double precision."""

import json
import math
import operator
from functools import reduce
from importlib.metadata import version
from itertools import count

import numpy as np
import onnx
import pandas as pd
from numpy.typing import NDArray
from onnx import helper
from torch import nn

from fedsim.data.encoding import Encoder
from fedsim.data.encoding.baseline import MOST_LOG_HAZARD_RATIO
from fedsim.data.encoding.columns import INDICATOR, MOST_DEVIATIONS, NumberEncoding
from fedsim.data.format_1 import MARKS
from fedsim.dp.cells.spellings import EMPTY, parse_dates, spellings_of
from fedsim.dp.floats import Floats
from fedsim.dp.queries.axes import (
    HASH_MULTIPLIER,
    HASH_PRIME,
    Bins,
    Hashed,
    numbers_of,
    spelling_of,
)
from fedsim.errors import InputError
from fedsim.federation.model import Model
from fedsim.models.attribution import Boosted, DenseNetwork
from fedsim.workflows.export.graph import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT32,
    INT64,
    OPSETS,
    STRING,
    OnnxGraph,
    Value,
)
from fedsim.workflows.export.terms import Curve, Lookup, read_cells
from fedsim.workflows.export.text import Texts

_ROWS_AT_ONCE = 2048  # so that memory does not grow with the trees, the layers or the longest text
_IR_VERSION = 9
_PLAIN_NUMBER = r"0|-?[1-9]\d{0,14}"
_ANY_NUMBER = r"(\PL|usd|eur|gbp|chf)*\d(\PL|e|usd|eur|gbp|chf)*"


def onnx_model(model: Model, network: DenseNetwork | Boosted, terms: list[Curve | Lookup]) -> bytes:
    """The serialised model. A row with a cell that it cannot be sure of comes out as NaN."""
    encoder, layout = model.encoder, model.encoder.layout
    names, output = layout.feature_columns, "probabilities" if layout.classes else "prediction"
    if output in names:
        raise InputError(f"ONNX cannot have an input named {output!r}. Rename it and train again.")
    prefix = "_" * (1 + max(len(name) - len(name.lstrip("_")) for name in names))
    graph = OnnxGraph(f"{prefix}{number}" for number in count())
    kinds = {name: DOUBLE if _kind(encoder, name) == "number" else STRING for name in names}
    inputs = {name: graph.input(kind, ["rows", 1], name) for name, kind in kinds.items()}
    rows = inputs[names[0]].op("Shape", end=1)
    shape = [len(layout.classes)] if layout.classes else []

    body = OnnxGraph(graph.names)
    start = body.input(INT64, []).op("Unsqueeze", [0]) * _ROWS_AT_ONCE
    goes_on, end = body.input(BOOL, []).op("Identity"), start + _ROWS_AT_ONCE
    part = {
        term.column: body.op("Slice", inputs[term.column], start, end).op("Reshape", [-1])
        for term in terms
    }
    batch = _Batch(encoder, part, terms)
    size = part[terms[0].column].op("Shape")
    found = _predictions(encoder, batch.outputs(network), batch.unsure)
    spare = body.op("Sub", body.op("Min", rows, [_ROWS_AT_ONCE]), size)  # a Loop stacks equal parts
    found = found.op("Pad", body.op("Concat", [0], spare, axis=0), None, [0])
    steps = body.finish([(goes_on, BOOL, []), (found, DOUBLE, [None, *shape])])

    batches = ((rows + (_ROWS_AT_ONCE - 1)) / _ROWS_AT_ONCE).op("Squeeze")
    found = batches.op("Loop", True, body=steps).op("Reshape", [-1, *shape])
    (result,) = graph.ops("Slice", [found, [0], rows], [output])
    whole = helper.make_model(
        graph.finish([(result, DOUBLE, ["rows", *shape])]),
        opset_imports=[helper.make_opsetid(*each) for each in OPSETS.items()],
        ir_version=_IR_VERSION,
        producer_name="fedsim",
        producer_version=version("fedsim-dp"),
    )
    facts = {
        "target": layout.target,
        "classes": json.dumps(model.classes),
        "columns": json.dumps({name: _kind(encoder, name) for name in names}),
        "horizon": json.dumps(model.horizon),
        "card": model.card.model_dump_json(),
    }
    helper.set_model_props(whole, facts)
    onnx.checker.check_model(whole)
    return bytes(whole.SerializeToString())


def _kind(encoder: Encoder, name: str) -> str:
    return encoder.layout.columns.get(name, "number")


def _predictions(encoder: Encoder, outputs: Value, unsure: list[Value]) -> Value:
    """As `Encoder.predictions`."""
    is_unsure = reduce(operator.or_, unsure) if unsure else outputs.column(0).op("IsNaN")
    if encoder.layout.classes:
        return is_unsure.op("Unsqueeze", [1]).where(math.nan, outputs.op("Softmax"))
    unit, offset = encoder.score_scale
    score = outputs.column(0) * float(unit) + float(offset)
    if encoder.baseline:  # the chance of the event by the horizon
        ratio = score.op("Clip", -MOST_LOG_HAZARD_RATIO, MOST_LOG_HAZARD_RATIO).op("Exp")
        score = score.graph.op("Sub", 1.0, (ratio * -sum(encoder.baseline.hazards)).op("Exp"))
    return is_unsure.where(math.nan, score)


class _Batch:
    """Some rows of each column, as vectors. All their distinct texts are read together, once."""

    def __init__(self, encoder: Encoder, columns: dict[str, Value], terms: list[Curve | Lookup]):
        self._encoder, self._columns, self._terms = encoder, columns, terms
        self.unsure: list[Value] = []
        if texts := [name for name in columns if _kind(encoder, name) != "number"]:
            graph = columns[texts[0]].graph
            cells = graph.op("Concat", *(columns[name] for name in texts), axis=0)
            distinct, _, places = graph.ops("Unique", [cells], [next(graph.names) for _ in "abc"])
            places = places.op("Reshape", [len(texts), -1])
            self._places = {name: places.op("Gather", at) for at, name in enumerate(texts)}
            known = (value for each in terms if isinstance(each, Lookup) for value in each.values)
            self._texts = Texts(distinct, [*known, *(m for n in texts for m in self._marks(n))])

    def outputs(self, network: DenseNetwork | Boosted) -> Value:
        rows = {each.column: self._rows(each) for each in self._terms if isinstance(each, Lookup)}
        parts = (
            rows[term.column].pick(term.table)
            if isinstance(term, Lookup)
            else self._features(term) @ term.weights
            for term in self._terms
        )
        outputs = reduce(Value.__add__, parts)
        if isinstance(network, DenseNetwork):
            outputs += network.weights[0][1]
            kinds = ("Tanh" if isinstance(n, nn.Tanh) else "Relu" for n in network.layers[1::2])
            for activation, (weights, bias) in zip(kinds, network.weights[1:], strict=True):
                outputs = outputs.op(activation) @ weights + bias
            return outputs
        trees, leaves, width = network.leaves.shape
        if trees:
            leaf = reduce(Value.__add__, map(Value.pick, rows.values(), network.answers))
            leaf = leaf.cast(INT32) + np.arange(trees, dtype=np.int32) * leaves
            outputs += leaf.pick(network.leaves.reshape(-1, width)).op("ReduceSum", [1], keepdims=0)
        return outputs + network.intercept

    def _marks(self, name: str) -> list[str]:
        return list(map(spelling_of, self._encoder.layout.declaration(name).missing))

    def _numbers(self, name: str) -> Value:
        """A number, or a date in days. It is NaN where it is missing or declared to be."""
        marks = spellings_of(self._marks(name))
        if _kind(self._encoder, name) == "date":
            values, unsure = self._texts.days
            is_mark = self._texts.folded.look_up(dict.fromkeys(self._marks(name), 1), 0).equals(1)
            self.unsure.append(self._places[name].pick(unsure & ~is_mark))
            values = self._places[name].pick(values)
            codes = numbers_of(pd.Series(parse_dates(marks.strings, np.ones(len(marks), bool))))
        else:
            values = self._columns[name]
            codes = np.asarray(pd.to_numeric(self._marks(name), errors="coerce"), np.float64)
        for code in codes[~np.isnan(codes)].tolist():
            values = values.equals(code).where(math.nan, values)
        return _single(values) if self._encoder.layout.array else values

    def _features(self, term: Curve) -> Value:
        values = self._numbers(term.column)
        if term.encoding is None:
            self.unsure.append(values.op("IsNaN") | values.op("IsInf"))
        features = _number_features(term.encoding, values) if term.encoding else [values]
        columns = (each.op("Unsqueeze", [1]) for each in features)
        return _single(values.graph.op("Concat", *columns, axis=1))

    def _rows(self, term: Lookup) -> Value:
        """Each row's place in the term's table."""
        if _kind(self._encoder, term.column) == "text":
            return self._rows_of_text(term)
        values = self._numbers(term.column)
        if isinstance(term.axis, Bins):
            found = _search(values, np.array(term.axis.edges)).pick(term.rows)
        else:
            cells = read_cells(self._encoder, term.column, term.values).dropna().drop_duplicates()
            cells = cells.sort_values()
            keys, rows = numbers_of(cells), term.rows_of(cells)
            place = _search(values, keys)
            is_listed = place.pick(np.append(np.nan, keys)).equals(values)
            found = is_listed.where(place.pick(np.append(0, rows)), term.others[0])
        return values.op("IsNaN").where(term.rows[-1], found)

    def _rows_of_text(self, term: Lookup) -> Value:
        texts, axis, name, missing = self._texts, term.axis, term.column, int(term.rows[-1])
        marks = self._marks(name)
        codes = [mark for mark in marks if not np.isnan(pd.to_numeric(mark, errors="coerce"))]
        keys = [*map(spelling_of, (*term.values, *map(float, codes)))]
        is_blank = read_cells(self._encoder, name, keys).isna()
        rows = np.where(is_blank, missing, term.rows_of(keys))
        found = texts.spellings.look_up(dict(zip(keys, rows.tolist(), strict=True)), -1)
        marks += [*EMPTY, *MARKS]
        blanks = np.array(marks, object)[read_cells(self._encoder, name, marks).isna()]
        found = texts.folded.look_up(dict.fromkeys(blanks, 1), 0).equals(1).where(missing, found)

        unsure, is_other = texts.unsure, found < 0
        others: Value | np.int64 = term.others[0]
        if codes:  # any spelling of such a number is missing, and there are many
            may_be_code = texts.spellings.matches(_ANY_NUMBER)
            unsure |= is_other & may_be_code & ~texts.spellings.matches(_PLAIN_NUMBER)
            unsure |= texts.folded.matches(r"-?[\d.]+ 00:00:00")  # spelt as a code, but no number
        if term.hashes and isinstance(axis, Hashed) and axis.hash == "polynomial":
            number, unhashed = texts.hashes
            mixed = (number + axis.salt % HASH_PRIME) % HASH_PRIME * HASH_MULTIPLIER % HASH_PRIME
            others = (mixed % axis.buckets).pick(term.others)
            unsure |= is_other & unhashed
        elif term.hashes:
            unsure |= is_other
        self.unsure.append(self._places[name].pick(unsure))
        return self._places[name].pick(is_other.where(others, found))


def _single(values: Value) -> Value:
    """Rounded as the encoder's features are."""
    return values.cast(FLOAT).cast(DOUBLE)


def _search(values: Value, edges: Floats | NDArray[np.int64]) -> Value:
    """How many of the sorted `edges` are at most each value, by bisection."""
    steps = len(edges).bit_length()
    padded = values.graph.op("Identity", np.append(edges, np.full(2**steps - len(edges), np.nan)))
    found = values.op("IsNaN").cast(INT64) * 0
    for step in (2**power for power in reversed(range(steps))):
        found += (values >= (found + (step - 1)).pick(padded)).cast(INT64) * step
    return found


def _number_features(encoding: NumberEncoding, values: Value) -> list[Value]:
    """As `NumberEncoding.write`."""
    scale, missing = encoding.scale, values.op("IsNaN")
    bent = values.op("Clip", *map(float, scale.bounds)) if scale.bounds else values
    if scale.knee:  # ONNX Runtime has asinh only in single precision
        size = (bent / scale.knee).op("Abs")
        bent = bent.op("Sign") * (size + (size * size + 1.0).op("Sqrt")).op("Log")
    features = [
        ((bent - scale.centre) / scale.deviation).op("Clip", -MOST_DEVIATIONS, MOST_DEVIATIONS)
    ]
    if encoding.nonzero_share is not None:
        zero = values.equals(0.0)
        features = [
            zero.where(0.0, features[0]),
            ((~zero).cast(DOUBLE) - float(encoding.nonzero_share)) * INDICATOR,
        ]
    if encoding.kind == "date":
        whole = values.op("Floor")
        year, day = values * (2 * np.pi) / 365.2425, (values - whole) * (2 * np.pi)
        weekend = ((missing.where(0.0, whole).cast(INT64) + 3) % 7 >= 5).cast(DOUBLE)
        season = (year.op("Sin"), year.op("Cos"))
        time = (day.op("Sin"), (day.op("Cos") - 1.0) / -2.0)
        features += [each * (INDICATOR / 2) for each in (*season, (weekend - 2 / 7) * 2.0, *time)]
    features = [missing.where(0.0, each) for each in features]
    if encoding.missing_share is not None:
        features.append((missing.cast(DOUBLE) - float(encoding.missing_share)) * INDICATOR)
    return features
