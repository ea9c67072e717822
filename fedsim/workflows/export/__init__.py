"""`fedsim.export`: a trained table model as a file that is used without fedsim."""

from os import PathLike
from pathlib import Path

from fedsim.dp.queries.axes import Hashed
from fedsim.dp.schema import Schema, SchemaLike
from fedsim.durable import write_atomically
from fedsim.errors import InputError
from fedsim.federation.model import Model
from fedsim.federation.model_loading import load_model
from fedsim.workflows.destinations import check_destinations
from fedsim.workflows.export.terms import Lookup, terms_of

_LISTING = "as categories in a file of [columns], with --schema (schema=)"


def export(
    model: Model | str | PathLike[str], out: str | PathLike[str], *, schema: SchemaLike = None
) -> tuple[str, ...]:
    """Writes a linear, MLP or boosted model as ONNX, or as a points scorecard.

    The file is made from `model/` and `schema` alone, so it costs no privacy.

    Args:
        model: A trained model, or its run's folder or `model/`.
        out: A name that ends in .onnx, which needs the extra `export`; or in .csv, for the
            scorecard of a linear model or of a boosted one without trees.
        schema: Publicly known `categories` of columns whose values the model knows only by hash.

    Returns:
        Notes on what the file cannot do. Usually there are none.

    Example:
        >>> import fedsim
        >>> made_up = {"data": {"generate": {"rows": 500}}, "report": {"pages": False}}
        >>> fedsim.export(fedsim.run(made_up, engine="local").folder, "points.csv")
        ()
    """
    out, is_file = Path(out), isinstance(schema, str | PathLike)
    if (suffix := out.suffix.lower()) not in (".onnx", ".csv"):
        raise InputError(f"Cannot tell what to write to {out}. Name a .onnx or a .csv file.")
    check_destinations([out], [Path(schema)] if is_file else [])  # type: ignore[arg-type]
    if isinstance(model, str | PathLike):
        model = load_model(model)
    if not isinstance(model, Model):
        raise InputError(
            f"Cannot export a {type(model).__name__}. Give a run's folder, a result's model or an "
            "estimator's model_."
        )
    network, card = model.table_network("exported"), model.card
    terms = terms_of(network, model.encoder, Schema.of(schema))
    hashed = [term for term in terms if isinstance(term, Lookup) and term.hashes]
    warning = "" if card.private else f"This model is NOT PRIVATE. {card.not_private_because}"
    notes = [warning] if warning else []
    if suffix == ".csv":
        from fedsim.data.writing import write_table
        from fedsim.workflows.export.scorecard import scorecard

        write_table(scorecard(network, model.encoder, terms, warning=warning), out)
        fate = "The line for other values stands for them, and is right only `within` its margin"
    else:
        hashed = [t for t in hashed if isinstance(t.axis, Hashed) and t.axis.hash != "polynomial"]
        if unlisted := [term.column for term in hashed if not term.values]:
            raise InputError(
                f"This model is from an earlier fedsim, and knows the values of {unlisted!r:.200} "
                f"only by a hash that ONNX lacks. List them {_LISTING}, or train it again."
            )
        try:
            from fedsim.workflows.export.onnx_model import onnx_model
        except ModuleNotFoundError as error:
            if error.name != "onnx":
                raise
            raise InputError("ONNX needs the extra: pip install 'fedsim-dp[export]'.") from None
        graph = onnx_model(model, network, terms)
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, graph)
        fate = "ONNX lacks this model's hash, so a row with one comes out as NaN"
    if hashed:
        notes.append(
            f"The model tells unnamed values of {[term.column for term in hashed]!r:.200} apart by "
            f"hash. {fate}. List the values that you expect {_LISTING}."
        )
    return tuple(notes)
