"""Models of rows that lie in one place, with no privacy: boosting, and a linear one."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedsim.data.encoding import Encoder
from fedsim.data.encoding.columns import MOST_DEVIATIONS, CategoryEncoding, NumberEncoding, Scale
from fedsim.data.encoding.fitting import HEAVY_TAIL, most_categories
from fedsim.data.population import Indices, Layout, Rows
from fedsim.dp.floats import Floats
from fedsim.dp.queries.axes import Categories, numbers_of, spelling_of
from fedsim.federation.metrics import Array
from fedsim.models.forest import Forest

LEAST_ROWS_TO_BOOST = 60  # below this, a fold cannot fill two of scikit-learn's leaves
_LEAST_UNITS, _LEAST_IN_A_CATEGORY = 20, 3
_ENOUGH_TO_VALIDATE, _MOST_TREES = 20_000, 3000
_LARGEST = 1e150  # whose square is finite


def folds_of(targets: Array, persons: Indices | None, *, count: int, seed: int) -> Indices:
    """Each row's fold. A person's rows share one, and the targets are spread evenly."""
    owners = np.arange(len(targets)) if persons is None else persons
    _, firsts, units = np.unique(owners, return_index=True, return_inverse=True)
    lots = np.random.default_rng(seed).random(len(firsts))
    ranks = np.lexsort((lots, targets[firsts])).argsort()
    return ranks[units] % count


def boosting(*, classes: int, seed: int, **settings: Any) -> Any:
    """scikit-learn's histogram boosting, not yet fitted."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    kind = HistGradientBoostingClassifier if classes else HistGradientBoostingRegressor
    # Without the penalty, a leaf of a rare class takes a huge step.
    return kind(l2_regularization=1.0, random_state=seed % 2**32, **settings)


@dataclass(frozen=True)
class OwnModel:
    """The mean of one model for each fold, none of which saw that fold.

    Its scores are log odds for each class, or a regression's value in the encoder's deviations.
    `validated` are the scores of the validated rows, each by the model that did not see it.
    """

    validated: Floats
    intercept: Floats
    slopes: Floats  # [features, outputs]
    trees: list[tuple[int, Array]]  # as `Forest.of` takes them


@dataclass(frozen=True)
class OwnModels:
    """What a site can learn by itself. None of it depends on the shared model."""

    encoder: Encoder
    rows: Indices  # those that were validated
    targets: Array  # theirs, a regression's in the encoder's deviations
    draws: int  # how many people they are
    models: dict[str, OwnModel]

    @property
    def validated(self) -> dict[str, Floats]:
        """Each model's scores of the validated rows."""
        return {name: model.validated for name, model in self.models.items()}


def own_models(rows: Rows, layout: Layout, *, seed: int) -> OwnModels:
    """Boosting and a linear model, where the rows are enough to validate them."""
    encoder, count = _own_encoder(rows, layout), len(rows)
    units = count if rows.persons is None else len(np.unique(rows.persons))
    classes = len(layout.classes)
    targets = rows.targets if classes else encoder.target.apply(rows.targets, limit=np.inf)
    if units < _LEAST_UNITS or not (encoder.columns and np.ptp(targets)):
        return OwnModels(encoder, np.arange(count), targets, units, {})
    features = encoder.features(rows.features)
    # A large table needs only a few folds, each of which then holds less back.
    parts = 5 if count < 2 * _ENOUGH_TO_VALIDATE else 10
    folds = folds_of(targets, rows.persons, count=parts, seed=seed)
    used = min(parts, max(2, math.ceil(parts * _ENOUGH_TO_VALIDATE / count)))

    def averaged(fit: Callable[[_Fold], OwnModel]) -> OwnModel:
        fits = [fit(_Fold(features, targets, classes, folds == k, seed + k)) for k in range(used)]
        validated = np.zeros((count, layout.outputs))
        for fold, each in enumerate(fits):
            validated[folds == fold] = each.validated
        return OwnModel(
            validated[folds < used],
            np.mean([each.intercept for each in fits], axis=0),
            np.mean([each.slopes for each in fits], axis=0),
            scaled([tree for each in fits for tree in each.trees], 1 / used),
        )

    models = {"linear": averaged(_Fold.linear)}
    if count >= LEAST_ROWS_TO_BOOST:
        models["boosting"] = averaged(_Fold.boosted)
    checked = np.flatnonzero(folds < used)
    return OwnModels(encoder, checked, targets[checked], units * len(checked) // count, models)


def scaled(trees: list[tuple[int, Array]], factor: float) -> list[tuple[int, Array]]:
    """Copies of the trees, with their leaves multiplied."""
    copies = [(output, nodes.copy()) for output, nodes in trees if factor]
    for _, nodes in copies:
        nodes["value"] *= factor
    return copies


@dataclass(frozen=True)
class _Fold:
    features: Array
    targets: Array
    classes: int
    held: Array  # whether each row is held back
    seed: int

    @property
    def _known(self) -> tuple[Array, Array]:
        return self.features[~self.held], self.targets[~self.held]

    def linear(self) -> OwnModel:
        from sklearn.linear_model import LogisticRegression, Ridge

        estimator = LogisticRegression(C=0.2, max_iter=1000) if self.classes else Ridge(alpha=3.0)
        intercept, slopes, outputs = self._start()
        if len(outputs):
            estimator.fit(*self._known)
            intercept[outputs] = estimator.intercept_
            slopes[:, outputs] = np.atleast_2d(estimator.coef_).T
        return self._model(intercept, slopes, [])

    def boosted(self) -> OwnModel:
        """Small trees on some of the features, which differ between folds and so average well."""
        intercept, slopes, outputs = self._start()
        if not len(outputs):
            return self._model(intercept, slopes, [])
        features, targets = self._known
        checked = self.held & (np.isin(self.targets, targets) if self.classes else True)
        estimator = boosting(
            classes=self.classes,
            seed=self.seed,
            max_iter=min(600, max(20, _MOST_TREES // len(outputs))) if checked.any() else 20,
            max_leaf_nodes=int(np.clip(math.sqrt(len(targets)) / 6, 8, 31)),
            min_samples_leaf=int(np.clip(len(targets) // 1000, 5, 20)),
            max_features=float(np.clip(5 / features.shape[1], 0.3, 1)),
            early_stopping=bool(checked.any()),
            n_iter_no_change=15,
            tol=1e-5,
        )
        # scikit-learn's own validation rows would part one person's rows.
        check = {"X_val": self.features[checked], "y_val": self.targets[checked]}
        estimator.fit(features, targets, **(check if checked.any() else {}))
        intercept[outputs] = estimator._baseline_prediction.ravel()
        trees = [
            (output, tree.nodes)
            for step in estimator._predictors
            for output, tree in zip(outputs.tolist(), step, strict=True)
        ]
        return self._model(intercept, slopes, trees)

    def _start(self) -> tuple[Floats, Floats, Indices]:
        """A constant, and the outputs that scikit-learn fits: none for one class, one for two."""
        targets = self.targets[~self.held]
        slopes = np.zeros((self.features.shape[1], self.classes or 1))
        if not self.classes:
            return np.array([targets.mean()]), slopes, np.arange(1)
        counts = np.bincount(targets, minlength=self.classes)
        seen, logs = np.flatnonzero(counts), np.log(counts.clip(0.5))
        # A class with no row counts as half of one, on the scale that scikit-learn will use.
        if len(seen) > 2:
            return logs - logs[seen].mean(), slopes, seen
        return logs - logs[seen[0]], slopes, seen[1:]

    def _model(self, intercept: Floats, slopes: Floats, trees: list[tuple[int, Array]]) -> OwnModel:
        scores = intercept + self.features[self.held] @ slopes
        Forest.of(trees).add_to(scores, self.features[self.held])
        return OwnModel(scores, intercept, slopes, trees)


def _own_encoder(rows: Rows, layout: Layout) -> Encoder:
    """From exact counts, so it has the site's own categories and the whole range of its numbers."""
    table, most = rows.table(layout), most_categories(layout, len(rows))
    columns: list[NumberEncoding | CategoryEncoding] = []
    for name in layout.feature_columns:
        if (kind := layout.table_columns[name]) == "text":
            counts = table[name].value_counts().groupby(spelling_of).sum()
            counts = counts[counts >= _LEAST_IN_A_CATEGORY].nlargest(most)
            axis = Categories(column=name, values=tuple(counts.index))
            sizes = np.bincount(axis.codes(table), minlength=axis.size)
            cells = np.flatnonzero((sizes >= _LEAST_IN_A_CATEGORY) & (sizes < len(table)))
            shares = tuple(sizes[cells] / len(table))
            columns += [CategoryEncoding(axis=axis, cells=tuple(cells.tolist()), shares=shares)]
        elif np.isfinite(values := numbers_of(table[name])).any():
            missing = float(np.isnan(values).mean()) or None
            scale = _whole_range(values[np.isfinite(values)], may_bend=kind == "number")
            columns.append(
                NumberEncoding(
                    kind=kind, column=name, scale=scale, missing_share=missing, located=True
                )
            )
    target = Scale()
    if not layout.classes:
        target = Scale(centre=rows.targets.mean(), deviation=rows.targets.std() or 1.0)
    return Encoder(layout=layout, columns=tuple(c for c in columns if c.names), target=target)


def _whole_range(values: Floats, *, may_bend: bool) -> Scale:
    """Clips no value, since trees may split anywhere."""
    values, knee = values.clip(-_LARGEST, _LARGEST), None
    typical = float(np.median(np.abs(values[values != 0]))) if values.any() else 0.0
    if may_bend and np.abs(values).max() > HEAVY_TAIL * typical > 1 / _LARGEST:
        knee = typical / 2
        values = np.arcsinh(values / knee)
    reach = np.abs(values - values.mean()).max() / MOST_DEVIATIONS
    return Scale(centre=values.mean(), deviation=max(values.std(), reach) or 1.0, knee=knee)
