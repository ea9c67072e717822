"""Writes api/ from the docstrings: python docs/api_reference.py"""

import importlib
import inspect
import re
import types
from pathlib import Path

import griffe
from pydantic import BaseModel

FOLDER = Path(__file__).with_name("api")
NOTE = "<!-- Written by api_reference.py from the docstrings. Edit those. -->"
PAGES = {
    "fedsim": "Runs, models, sweeps, audits and deployments",
    "fedsim.strategies": "Strategies, and the two halves of an algorithm",
    "fedsim.core": "Your own computation across sites",
    "fedsim.dp": "What the toolkit's parts share",
    "fedsim.dp.statistics": "Counts, means, regressions and curves",
    "fedsim.dp.mechanisms": "Noise and selection",
    "fedsim.dp.budget": "Budgets",
    "fedsim.dp.accounting": "Accountants and calibration",
    "fedsim.dp.events": "What is accounted",
    "fedsim.dp.sgd": "DP-SGD",
    "fedsim.dp.synthetic": "Synthetic tables",
    "fedsim.dp.attacks": "Attacks",
    "fedsim.dp.schema": "Declared columns",
    "fedsim.dp.randomness": "Secret random streams",
    "fedsim.data.reading": "Reading tables",
    "fedsim.data.loading": "Dealing rows to sites",
    "fedsim.data.settings": "A scenario's data",
    "fedsim.workflows.vertical": "Vertical learning",
    "fedsim.secagg": "The masking protocol",
    "fedsim.report.page": "The page kit",
}


def public_names():
    """Each public function and class, with the most particular package that exports it."""
    owners = {}
    for package in reversed(PAGES):
        module = importlib.import_module(package)
        own = [n for n, each in vars(module).items() if getattr(each, "__module__", "") == package]
        for name in getattr(module, "__all__", [name for name in own if name[0] != "_"]):
            value = getattr(module, name)
            is_code = inspect.isfunction(inspect.unwrap(value)) or inspect.isclass(value)
            if is_code and (value not in owners or package == "fedsim"):
                owners[value] = package, name
    return owners


def our_bases(kind):
    return [base for base in kind.__mro__ if base.__module__.startswith("fedsim")]


def members(kind):
    """The public methods and properties that fedsim gives a class, as (name, function)."""
    found = {}
    for base in our_bases(kind):
        for name, member in list(vars(base).items()):
            for wrapped in ("fget", "func", "__func__"):
                member = getattr(member, wrapped, member)
            if name[0] != "_" and isinstance(member, types.FunctionType):
                found.setdefault(name, member)
    return found.items()


def call(name, function):
    """Without annotations, which an editor shows better."""
    signature = inspect.signature(function)
    given = [each for each in signature.parameters.values() if each.name not in ("self", "cls")]
    bare = [each.replace(annotation=each.empty) for each in given if each.name[0] != "_"]
    text = str(inspect.Signature(bare)).replace("<lambda>", "")
    return name + re.sub(r"<[^<>]*>|\w+\([^()]*\)", "...", text)


def described(docstring):
    """A docstring's Google sections, as Markdown."""
    # Arguments that share an entry must look like one name to the parser.
    text = re.sub(r"(?m)^ +(\w+, )+\w+:", lambda m: m[0].replace(", ", ","), docstring)
    sections = griffe.Docstring(text).parse("google", warnings=False, returns_multiple_items=False)
    for section in sections:
        kind, value = section.kind.value, section.value
        if kind == "text":
            yield value
        elif kind == "admonition":
            yield f"```pycon\n{value.contents}\n```"
        elif kind in ("returns", "yields"):
            yield f"{kind.capitalize()}: {' '.join(each.description for each in value)}"
        else:
            names = [f"Raises {e.annotation}" if kind == "raises" else e.name for e in value]
            yield listed(zip(names, (each.description for each in value), strict=True))


def listed(entries):
    return "\n".join(f"- `{n.replace(',', ', ')}`: {' '.join(text.split())}" for n, text in entries)


def entry(name, value):
    yield f"## {name}"
    is_model = inspect.isclass(value) and issubclass(value, BaseModel)
    if not inspect.isclass(value):
        yield f"`{call(name, value)}`"
    elif not is_model and any({"__init__", "__new__"} & {*vars(b)} for b in our_bases(value)):
        yield f"`{call(name, value.__init__ if '__init__' in vars(value) else value)}`"
    yield from described(inspect.cleandoc(value.__doc__ or ""))
    if is_model:
        fields = value.model_fields.items()
        yield listed((key, field.description) for key, field in fields if field.description)
    for key, member in members(value) if inspect.isclass(value) else ():
        if member.__doc__:
            is_method = callable(inspect.getattr_static(value, key)) or inspect.ismethod(
                getattr(value, key)
            )
            yield f"### `{call(f'{name}.{key}', member) if is_method else f'{name}.{key}'}`"
            yield from described(inspect.cleandoc(member.__doc__))


def pages():
    """The text of each file, by its name."""
    by_package = {package: {} for package in PAGES}
    for value, (package, name) in public_names().items():
        by_package[package][name] = value
    index = ["# API reference", NOTE, "`fedsim.dp` also exports most of its packages' names."]
    rows, texts = ["| Package | For |", "|---|---|"], {}
    for package, values in by_package.items():
        names = sorted(values, key=lambda name: (inspect.isclass(values[name]), name))
        if names:
            rows.append(f"| [`{package}`]({package}.md) | {PAGES[package]} |")
            contents = ", ".join(f"[{name}](#{name.lower()})" for name in names)
            parts = [part for name in names for part in entry(name, values[name])]
            texts[f"{package}.md"] = [f"# {package}", NOTE, contents, *filter(None, parts)]
    texts["README.md"] = [*index, "\n".join(rows)]
    return {name: "\n\n".join(parts) + "\n" for name, parts in texts.items()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, text in pages().items():
        (FOLDER / name).write_text(text, encoding="utf-8")
