"""Train on synthetic rows, and on real ones; test both models on real rows that neither saw."""

from collections.abc import Sequence

import numpy as np

from fedsim.dp.floats import Floats
from fedsim.dp.synthetic.evaluation.views import HOLDOUT, REAL, SYNTHETIC, AlignedColumn
from fedsim.settings import Settings

MOST_CLASSES = 20
_MOST_TRAINING_ROWS = 100_000


class Scores(Settings):
    """F1 is the rarer class's when there are two; with more, F1 and AUC average the classes."""

    f1: float | None = None
    auc: float | None = None
    r2: float | None = None


class Utility(Settings):
    """Gradient boosting's scores on the held-out rows."""

    target: str
    trained_on_real: Scores
    trained_on_synthetic: Scores


def has_classes(target: AlignedColumn) -> bool:
    values = target.numbers[REAL] if target.numbers else target.cells[REAL]
    return len(np.unique(values)) <= MOST_CLASSES


def utility(
    views: Sequence[AlignedColumn], target: AlignedColumn, rng: np.random.Generator
) -> Utility:
    present = np.flatnonzero(target.counts(REAL)[:-1])
    classes = present if has_classes(target) else None

    def examples(table: int) -> tuple[Floats, Floats]:
        if classes is None and target.numbers:
            labels = target.numbers[table]
        else:
            labels = np.where(np.isin(target.cells[table], present), target.cells[table], np.nan)
        rows = rng.permutation(np.flatnonzero(~np.isnan(labels)))[:_MOST_TRAINING_ROWS]
        columns = [(v.numbers or v.cells)[table][rows] for v in views if v is not target]
        return np.column_stack(columns).astype(float), labels[rows]

    test = examples(HOLDOUT)
    rarer = present[target.counts(REAL)[present].argmin()] if len(present) == 2 else None
    real, synthetic = (
        _regress(examples(table), test)
        if classes is None
        else _classify(examples(table), test, rarer)
        for table in (REAL, SYNTHETIC)
    )
    return Utility(target=target.name, trained_on_real=real, trained_on_synthetic=synthetic)


def _usable(features: Floats) -> Floats:
    """scikit-learn cannot bin a feature that is always missing."""
    return np.where(np.isnan(features).all(axis=0), 0.0, features)


def _classify(
    train: tuple[Floats, Floats], test: tuple[Floats, Floats], positive: float | None
) -> Scores:
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.metrics import f1_score, roc_auc_score

    (features, labels), (held, truth) = train, test
    classes = np.unique(truth)
    if len(classes) < 2 or not len(labels):
        return Scores()
    if len(np.unique(labels)) < 2:
        predicted, auc = np.full(len(truth), labels[0]), 0.5
    else:
        model = HistGradientBoostingClassifier(early_stopping=False, random_state=0)
        chances = model.fit(_usable(features), labels).predict_proba(held)
        predicted = model.classes_[chances.argmax(axis=1)]
        areas = [roc_auc_score(truth == c, chances @ (model.classes_ == c)) for c in classes]
        auc = float(np.mean(areas))
    scored = classes if positive is None else [positive]
    f1 = f1_score(truth, predicted, labels=scored, average="macro", zero_division=0)
    return Scores(f1=f1, auc=auc)


def _regress(train: tuple[Floats, Floats], test: tuple[Floats, Floats]) -> Scores:
    from sklearn.ensemble import HistGradientBoostingRegressor

    if min(len(train[1]), len(test[1])) < 2:
        return Scores()
    model = HistGradientBoostingRegressor(early_stopping=False, random_state=0)
    return Scores(r2=model.fit(_usable(train[0]), train[1]).score(*test))
