"""What a finished run leaves in its folder, and reading it back."""

from os import PathLike
from pathlib import Path

from pydantic import ValidationError

from fedsim.computations.result import PRIVACY, RELEASE, ComputationResult
from fedsim.core.answer_log import forget_secret
from fedsim.data.population import Rows
from fedsim.durable import write_atomically
from fedsim.errors import InputError, TrainingError
from fedsim.federation.result import Result
from fedsim.plan.plan import Plan

RESULT = "result.json"


class FailedRunError(TrainingError):
    """A run that ended with no model to trust. It abandoned `aborted_rounds` rounds."""

    aborted_rounds = 0


def write_outputs(folder: Path, result: Result, plan: Plan, *, rows: Rows | None = None) -> None:
    """`result.json` comes last, so a folder that has one is whole. No round, no `model/`.

    A simulation's `rows` give hashed categories their names in the analyst's report.
    """
    model, settings = result.model, plan.scenario
    trained = result.completed_rounds > 0
    if trained:
        model.save(folder / "model")
    if settings.report.pages:
        from fedsim.report.run.coefficients import linear_weights
        from fedsim.report.run.page import write_report
        from fedsim.report.statement import write_statement

        if trained:
            write_statement(folder / "model" / "statement.html", result.statement())
        write_report(
            folder / "report.html",
            result,
            result.held_out if trained else None,
            encoder=model.encoder,
            weights=linear_weights(result),
            threshold=result.threshold,
            rows=rows.features if rows else None,
        )
    indent = 1 if len(plan.sites) <= 1000 else None
    write_atomically(folder / RESULT, result.model_dump_json(indent=indent).encode())
    forget_secret(folder)


def raise_if_failed(result: Result, *, saved: bool) -> None:
    """Raises TrainingError if the model diverged, or no round completed."""
    if result.status == "completed":
        return
    if result.status == "diverged":
        cause = f"{result.notes[0]} Lower training.learning_rate."
    else:
        cause = f"No round completed, so there is no model. {result.rounds[0].reason}"
    kept = (
        "The last good model and the spending are" if result.completed_rounds else "The spending is"
    )
    error = FailedRunError(f"{cause} {kept} in {result.folder}." if saved else cause)
    error.aborted_rounds = sum(record.status == "aborted" for record in result.rounds)
    raise error


def load_result(folder: str | PathLike[str]) -> Result | ComputationResult:
    """Opens a finished run.

    Args:
        folder: The run's folder.

    Returns:
        A `Result` if it trained, and otherwise a `ComputationResult`.

    Example:
        >>> import fedsim
        >>> study = {"data": {"generate": {}}, "analysis": [{"name": "rows", "kind": "count"}]}
        >>> folder = fedsim.run(study, engine="local", overrides={"report.pages": False}).folder
        >>> list(fedsim.load_result(folder).tables)
        ['rows']
    """
    path = Path(folder) / RESULT
    kind = ComputationResult if (Path(folder) / RELEASE / PRIVACY).exists() else Result
    try:
        return kind.model_validate_json(path.read_bytes()).model_copy(
            update={"folder": Path(folder)}
        )
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except ValidationError:
        raise InputError(f"{path} is damaged, or from a newer fedsim.") from None
