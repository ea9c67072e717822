"""`help()` is enough: each public name gives its arguments, its result and an example that runs.

Docstrings have Google's sections. A function needs all three. A method needs no example of its
own, and nor does a class that is only a record, an interface or an error.
"""

import ast
import dataclasses
import doctest
import enum
import inspect
import re
import runpy
import textwrap
from pathlib import Path

import pytest
from pydantic import BaseModel

from fedsim.dp.mechanisms.release import Price, Release

REFERENCE = runpy.run_path(str(Path(__file__).parent.parent / "docs" / "api_reference.py"))
members, our_bases = REFERENCE["members"], REFERENCE["our_bases"]
each_name = pytest.mark.parametrize(
    "value",
    [pytest.param(each, id=".".join(name)) for each, name in REFERENCE["public_names"]().items()],
)


def unexplained(names, docstring):
    entries = re.findall(r"^\s+((?:\*{0,2}\w+, )*\*{0,2}\w+):(?: |$)", docstring, re.MULTILINE)
    explained = set(re.findall(r"\w+", " ".join(entries))) | {"self", "cls"}
    return [f"no entry for {name}" for name in names if name not in explained and name[0] != "_"]


def gaps_of_function(function):
    signature, docstring = inspect.signature(function), function.__doc__ or ""
    gaps = unexplained(signature.parameters, docstring)
    has_result = signature.return_annotation not in (None, "None")
    if has_result and not re.search(r"^\s*(Returns|Yields):", docstring, re.MULTILINE):
        gaps.append("no Returns:")
    return gaps


def gaps_of_class(kind):
    arguments = []
    if issubclass(kind, BaseModel):
        arguments = [name for name, field in kind.model_fields.items() if not field.description]
    elif not issubclass(kind, enum.Enum) and any(
        {"__init__", "__new__"} & vars(base).keys() for base in our_bases(kind)
    ):
        arguments = [] if is_interface(kind) else inspect.signature(kind).parameters
    gaps = unexplained(arguments, "\n".join(base.__doc__ or "" for base in our_bases(kind)))
    for name, member in members(kind):
        if not member.__doc__:
            if not any(getattr(vars(base).get(name), "__doc__", None) for base in kind.__mro__):
                gaps.append(f"{name}: no docstring")
        elif len(inspect.signature(member).parameters) > 1:  # else its summary says what it gives
            gaps += [f"{name}: {gap}" for gap in gaps_of_function(member)]
    return gaps


def is_interface(kind):
    return getattr(kind, "_is_protocol", False) or inspect.isabstract(kind)


def needs_example(value):
    return not inspect.isclass(value) or not (
        dataclasses.is_dataclass(value)
        or is_interface(value)
        or issubclass(value, tuple | Exception | enum.Enum)
    )


@each_name
def test_the_docstring_gives_every_argument_the_result_and_an_example(value):
    gaps = gaps_of_class(value) if inspect.isclass(value) else gaps_of_function(value)
    if not ast.get_docstring(definition(value)):  # a dataclass makes one up
        gaps.append("no docstring")
    if needs_example(value) and ">>>" not in (value.__doc__ or ""):
        gaps.append("no example")
    assert not gaps, "; ".join(gaps)


def definition(value):
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def annotations(node):
    """As they are written, since numpy's and pandas's own types hold `Any` within them."""
    if isinstance(node, ast.FunctionDef):
        if node.name[0] != "_" or node.name in ("__init__", "__call__"):
            yield from (each.annotation for each in ast.walk(node.args) if type(each) is ast.arg)
            yield node.returns
    elif isinstance(node, ast.AnnAssign) and node.target.id[0] != "_":
        yield node.annotation
    elif isinstance(node, ast.ClassDef):
        for statement in node.body:
            yield from annotations(statement)


@each_name
def test_the_signature_has_real_types(value):
    parts = our_bases(value) if inspect.isclass(value) else [value]
    # A release's error and scale are a number, a Series, a dict or a Line, as its value is.
    parts = [part for part in parts if part not in (Price, Release)]
    written = [
        ast.unparse(each) for part in parts for each in annotations(definition(part)) if each
    ]
    assert not [each for each in written if re.search(r"\bAny\b", each)]


@pytest.mark.end_to_end
@each_name
def test_the_examples_run_as_shown(value, tmp_path, monkeypatch):
    """Each starts with no names defined, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(
        verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    report = []
    for name, part in [
        (value.__name__, value),
        *(members(value) if inspect.isclass(value) else ()),
    ]:
        examples = doctest.DocTestParser().get_doctest(part.__doc__ or "", {}, name, None, 0)
        runner.run(examples, out=report.append)
    assert not report, "".join(report)
