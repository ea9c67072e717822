"""A site's own model, from the shared one and its own rows. Nothing is released, or spent."""

from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from torch import nn

from fedsim.data.options import ReadingOptions
from fedsim.data.population import Features, Rows
from fedsim.data.reading.tables import Source
from fedsim.dp.floats import Floats
from fedsim.errors import InputError
from fedsim.federation.drift import check_drift
from fedsim.federation.folder import SCENARIO
from fedsim.federation.metrics import final_scores
from fedsim.federation.model import Model
from fedsim.federation.model_loading import load_model
from fedsim.federation.personalised import (
    OwnPart,
    Personalisation,
    PersonalisedCard,
    PersonalisedModel,
    check_own_folder,
    scores_of,
)
from fedsim.federation.result import Result
from fedsim.models.forest import Forest
from fedsim.settings import read_toml
from fedsim.workflows.outputs import RESULT
from fedsim.workflows.personalising.blending import SHARED, Blend, best_blend
from fedsim.workflows.personalising.own_models import OwnModels, own_models, scaled
from fedsim.workflows.personalising.site_rows import read_site

_WEAK_EPSILON = 10  # above which noise no longer keeps a large model from learning rows by heart


def personalise(
    model: Model | Result | str | PathLike[str],
    table: Source | tuple[ArrayLike, ArrayLike],
    *,
    out: str | PathLike[str] | None = None,
    person_column: str | None = None,
    unseen: bool = False,
    reading: ReadingOptions | None = None,
    allow_drift: bool = False,
    factory: str | Callable[..., nn.Module] | None = None,
    site: str | PathLike[str] | None = None,
    seed: int = 0,
) -> PersonalisedModel:
    """Combines a shared model with one site's rows, into a model that must stay at that site.

    It recalibrates the shared model, and blends in the site's own boosting and linear model where
    cross-validation says that they help. That spends no privacy, and the result has none.

    Args:
        model: The shared model, a run's result, or the folder of either.
        table: The site's rows, with the target: a file, a DataFrame, or (features, targets).
        out: A new folder to keep the model in. By default nothing is written.
        person_column: Names each row's person, whose rows then share a fold. By default the run's.
        unseen: Whether the shared model was trained on none of these rows.
        reading: What a file leaves open, such as its decimal mark.
        allow_drift: Go on even if a column plainly does not fit, such as one in other units.
        factory: What built the shared model, if it is of your own design and is given as a folder.
        site: Whose layers to put in, as for `load_model`, if some stayed at the sites of a run
            that is given as a folder.
        seed: Chooses the folds.

    Returns:
        The model. Its `card.personalised` has the weights, and the scores on the site's rows.

    Example:
        >>> import fedsim
        >>> import numpy as np
        >>> import pandas as pd
        >>> table = pd.DataFrame({"dose": np.arange(1000) % 20})
        >>> shared = fedsim.run(table.assign(ill=table.dose > 9), target="ill", engine="local")
        >>> ours = table[:300].assign(ill=table.dose.between(5, 9))
        >>> own = fedsim.personalise(shared, ours, out="ours")
        >>> own.predict(pd.DataFrame({"dose": [2, 7, 15]})).tolist(), own.card.private
        ([False, True, False], False)
    """
    if out is not None:
        check_own_folder(Path(out))
    if site is not None and isinstance(model, Result | Model):
        raise InputError("With a site, give the run's folder, which holds that site's layers.")
    if isinstance(model, Result):  # which has no folder of its own unless it was saved
        run, shared = model.folder if (model.folder / RESULT).is_file() else None, model.model
    elif isinstance(model, Model):
        run, shared = None, model
    else:
        run, shared = Path(model), load_model(model, factory=factory, site=site)
    if reason := why_not(shared):
        raise InputError(reason)
    if person_column is None and run and (run / SCENARIO).is_file():
        person_column = read_toml(run / SCENARIO).get("data", {}).get("person_column")
    if person_column is None and shared.card.unit == "person":
        raise InputError(
            "In this model's data one person has several rows, which must share a fold. Name "
            "their column with --person-column (person_column=)."
        )
    if isinstance(table, tuple):
        table = _with_target(shared, *table)
    rows, notes = read_site(shared, table, person_column=person_column, reading=reading)
    if not allow_drift:
        check_drift(shared.encoder, rows.frame)
    own = own_models(rows, shared.encoder.layout, seed=seed)
    found = combined(shared, rows, own, unseen=unseen, notes=notes)
    if out is not None:
        found.save(Path(out))
    return found


def why_not(model: Model) -> str:
    """Why the model cannot be personalised, or nothing."""
    layout = model.encoder.layout
    if isinstance(model, PersonalisedModel):
        return "This model is personalised already. Start from the shared one, which it has too."
    if model.card.local_layers:
        return "Some layers of this model stayed at the sites. Name yours with --site (site=)."
    if not layout.feature_columns or layout.task not in ("classification", "regression"):
        return "Only a model of a table's classes or amounts can be personalised."
    return ""


def combined(
    shared: Model, rows: Rows, own: OwnModels, *, unseen: bool = False, notes: Sequence[str] = ()
) -> PersonalisedModel:
    """The best blend of the shared model with the site's `own`, which were fitted to `rows`.

    Those never see the shared model's scores, so what it remembers of the rows cannot leak into
    their validation.
    """
    encoder, checked = own.encoder, rows.take(own.rows)
    predicted = np.concatenate([*shared.batches(checked.features, allow_drift=True)])
    if not np.isfinite(predicted).all():
        raise InputError("The shared model's predictions for these rows are not all finite.")
    scores = {SHARED: scores_of(predicted, encoder)} | own.validated
    size = sum(each.numel() for each in shared.module.parameters())
    memorised = not unseen and shared.card.epsilon > _WEAK_EPSILON and size > len(rows)
    blend = best_blend(scores, own.targets, own.draws, memorised=memorised)
    notes = [*notes, *_notes(rows, own, memorised=memorised)]
    how = Personalisation(
        rows=len(rows),
        people=None if rows.persons is None else len(np.unique(rows.persons)),
        weights=blend.weights,
        scores={
            name: final_scores(encoder.predictions(each), checked.targets)
            for name, each in (scores | {"personalised": blend.of(scores)}).items()
        },
        unseen=unseen,
        notes=tuple(notes),
    )
    card = PersonalisedCard.over(shared.card, how)
    return PersonalisedModel(shared.module, shared.encoder, card, shared, _own_part(own, blend))


def without_shared(own: OwnModels, features: Features) -> Floats:
    """What the same blending predicts with no shared model, for a site that has `own` models."""
    part = _own_part(own, best_blend(own.validated, own.targets, own.draws))
    return part.predictions(None, features)


def _own_part(own: OwnModels, blend: Blend) -> OwnPart:
    """The blend as one intercept, one set of slopes and one forest."""
    intercept, slopes = blend.offset, np.zeros((len(own.encoder.feature_names), len(blend.offset)))
    trees = []
    for name, model in own.models.items():
        weight = blend.weights.get(name, 0.0)
        intercept, slopes = intercept + weight * model.intercept, slopes + weight * model.slopes
        trees += scaled(model.trees, weight)
    shared_weight = np.array([blend.weights.get(SHARED, 0.0)])
    return OwnPart(own.encoder, shared_weight, intercept, slopes, Forest.of(trees))


def _with_target(model: Model, features: ArrayLike, targets: ArrayLike) -> pd.DataFrame:
    table = (
        features if isinstance(features, pd.DataFrame) else model.encoder.read(np.asarray(features))
    )
    if np.shape(targets) != (len(table),):
        raise InputError(f"Give one target for each of the {len(table):,} rows.")
    return table.assign(**{model.encoder.layout.target: np.asarray(targets)})


def _notes(rows: Rows, own: OwnModels, *, memorised: bool) -> list[str]:
    notes, classes = [], own.encoder.layout.classes
    if absent := [name for at, name in enumerate(classes) if at not in rows.targets]:
        notes.append(f"No row is of the class {absent[0]!r:.60}, so it was made less likely.")
    if not own.models:
        notes.append("The rows are too few or too alike to learn from, so they only recalibrate.")
    if memorised:
        notes.append(
            "With little or no noise, the shared model may know these rows by heart, so they were "
            "not allowed to raise its weight. If it never saw them, pass --unseen (unseen=True)."
        )
    return notes
