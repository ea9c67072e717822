"""Models trained to convergence with no privacy, on rows that lie in one place."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedsim.calibrated.survival import exact_baseline
from fedsim.data.follow_up import unsigned
from fedsim.data.population import Indices
from fedsim.dp.randomness import SecretStream
from fedsim.errors import TrainingError
from fedsim.federation.metrics import Array, scores
from fedsim.federation.survival_metrics import constant_curves
from fedsim.report.wording import main_score
from fedsim.workflows.personalising.own_models import LEAST_ROWS_TO_BOOST, boosting, folds_of
from fedsim.workflows.preparation import Study

# Learns from the training rows at some places, and gives predictions for some features.
Learner = Callable[[Indices, Array], Array]

_LEAST_EXPOSURE = 1e-4  # an event at time zero has none
_FOLDS, _ENOUGH_TO_VALIDATE = 3, 2000
_ADAM_RATES, _BATCH, _PATIENCE, _MOST_STRETCHES = (3e-3, 1e-3, 3e-4), 128, 3, 200


@dataclass(frozen=True)
class Learners:
    """Ways to learn from a study's training rows. No choice among them sees a held-out row."""

    study: Study

    @cached_property
    def _features(self) -> Array:
        return self.study.encoder.features(self.study.population.train.features)

    @property
    def _targets(self) -> Array:
        return self.study.population.train.targets

    @property
    def _classes(self) -> int:
        return len(self.study.population.layout.classes)

    @property
    def _is_survival(self) -> bool:
        return self.study.encoder.baseline is not None

    def _varies(self, targets: Array) -> bool:
        """Whether there is anything to learn."""
        return bool(np.ptp(targets) and (not self._is_survival or unsigned(targets)[1].sum() > 1))

    def predictions(self, learner: Learner) -> Array:
        """For the held-out rows, after learning from every training row."""
        held_out = self.study.encoder.features(self.study.population.test.features)
        return learner(np.arange(len(self._targets)), held_out)

    def best(self) -> tuple[str, Learner]:
        """The scenario's model, unless boosting beats it in cross-validation on a table."""
        model = self.study.plan.scenario.model
        if not self._varies(self._targets):
            return "constant", self._constant
        is_table = self.study.population.layout.feature_columns
        if is_table and len(self._targets) >= LEAST_ROWS_TO_BOOST and self._boosting_gain() > 0:
            return "boosting", self.boosting
        return "factory" if model.factory else model.kind, self.own_model

    def own_model(self, rows: Indices, features: Array) -> Array:
        """The scenario's model. A linear one has scikit-learn's default penalty."""
        from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge

        scenario = self.study.plan.scenario
        model = scenario.model
        if model.is_boosted:
            return self.boosting(rows, features)
        if model.kind != "linear" or any(
            (model.factory, model.weights, model.frozen, scenario.training.loss)
        ):
            return self._network(rows, features)
        linear = LogisticRegression(tol=1e-6, max_iter=10_000) if self._classes else Ridge()
        if self._is_survival:  # its penalty is on a mean, weighted by the hazards
            exposure = np.abs(self.study.encoder.targets(self._targets[rows])).sum()
            linear = PoissonRegressor(alpha=1 / exposure, solver="newton-cholesky")
        return self._estimate(linear, rows, features)

    def boosting(self, rows: Indices, features: Array) -> Array:
        stops_early = len(rows) >= 10
        if self._classes:  # its own validation tenth is stratified
            sizes = np.unique(self._targets[rows], return_counts=True)[1]
            stops_early = bool(sizes.min() > 1 and len(rows) >= 10 * len(sizes))
        trees = boosting(
            classes=self._classes,
            seed=self.study.plan.scenario.seed,
            max_iter=1000 if stops_early else 100,
            early_stopping=stops_early,
        )
        if self._is_survival:  # its own validation would be at the mercy of a few early events
            trees.set_params(loss="poisson", max_iter=100, early_stopping=False, max_depth=3)
        return self._estimate(trees, rows, features)

    def _boosting_gain(self) -> float:
        """In the score by which a site's joining is judged, or in loss where no fold has it."""
        everyone, found = np.arange(len(self._targets)), list[list[dict[str, float]]]()
        folds = self._folds(everyone, _FOLDS)
        for fold in range(_FOLDS if len(everyone) < _FOLDS * _ENOUGH_TO_VALIDATE else 1):
            held = folds == fold
            if held.any() and not held.all():
                features, targets = self._features[held], self._targets[held]
                rivals = (self.boosting, self.own_model)
                found.append([scores(each(everyone[~held], features), targets) for each in rivals])
        leading = main_score(("c_index",) if self._is_survival else ("auc", "r2"), self._classes)
        for name, sign in ((leading, 1), ("loss", -1)):
            gains = [new[name] - old[name] for new, old in found if name in new and name in old]
            if gains:
                return sign * sum(gains) / len(gains)
        return 0.0

    def _folds(self, rows: Indices, count: int) -> Indices:
        persons, seed = self.study.population.train.persons, self.study.plan.scenario.seed
        owners = None if persons is None else persons[rows]
        return folds_of(self._targets[rows], owners, count=count, seed=seed)

    def _constant(self, rows: Indices, features: Array) -> Array:
        """The mean, or the classes' shares by Laplace's rule."""
        targets = self._targets[rows]
        if baseline := self.study.encoder.baseline:
            return constant_curves(baseline.knots, targets, rows=len(features))
        if not self._classes:
            return np.full(len(features), targets.mean())
        counts = np.bincount(targets, minlength=self._classes) + 1
        return np.tile(counts / counts.sum(), (len(features), 1))

    def _estimate(self, estimator: Any, rows: Indices, features: Array) -> Array:
        targets, found = self._targets[rows], self._constant(rows, features)
        if not (self._varies(targets) and features.size):
            return found
        known, asked = (
            each.reshape(len(each), -1).astype(np.float64)
            for each in (self._features[rows], features)
        )
        if self._is_survival:  # the likelihood is Poisson's, given the baseline's hazards
            encoded = self.study.encoder.targets(targets).astype(np.float64)
            exposures = np.abs(encoded).clip(_LEAST_EXPOSURE)
            estimator.fit(known, (encoded > 0) / exposures, sample_weight=exposures)
            return self._curves(rows, *(np.log(estimator.predict(x)) for x in (known, asked)))
        estimator.fit(known, targets)
        if not self._classes:
            return np.asarray(estimator.predict(asked))
        seen = estimator.classes_  # the others keep the constant's small share
        found[:, seen] = found[0, seen].sum() * estimator.predict_proba(asked)
        return found

    def _curves(self, rows: Indices, fitted: Array, outputs: Array) -> Array:
        """For a model's `outputs`, by the baseline that suits those which it `fitted`."""
        first, columns = self.study.encoder.baseline, self.study.population.layout.feature_count
        assert first is not None
        own = fitted.astype(np.float64), self._targets[rows]
        return exact_baseline(first, *own, columns=columns).curves(outputs.astype(np.float64))

    def _network(self, rows: Indices, features: Array) -> Array:
        """Adam, slower each time that it stalls on a fifth of the rows; then that again on all."""
        from fedsim.dp import sgd
        from fedsim.models import outputs_of
        from fedsim.plan.learner import loss_of, module_of

        plan, encoder = self.study.plan, self.study.encoder
        if not self._varies(self._targets[rows]):
            return self._constant(rows, features)
        module, adam = module_of(plan, encoder), sgd.OptimizerSettings("adam")
        device, stream = plan.scenario.engine.device, SecretStream.from_seed(plan.scenario.seed)
        trainer = sgd.Trainer(module, loss_of(plan), optimizer=adam, device=device)
        held = self._folds(rows, 5) == 0
        fitting, checking = rows if held.all() else rows[~held], rows[held][:20_000]
        steps = min(500, max(20, len(fitting) // _BATCH))

        def stretch(weights: Array, places: Indices, rate: float) -> Array:
            shard = sgd.Shard(self._features[places], encoder.targets(self._targets[places]))
            job = sgd.Job(shard, sgd.StepPlan(min(1, _BATCH / len(places)), steps), stream, rate)
            return np.asarray(weights + trainer.train(weights, [job])[0])

        def predict(weights: Array, asked: Array) -> Array:
            sgd.set_weights(module, weights)
            return encoder.predictions(outputs_of(module, asked, classes=self._classes))

        first = best = sgd.get_weights(module)
        least, schedule = math.inf, list[float]()
        for rate in _ADAM_RATES:
            weights, waited = best, 0
            while waited < _PATIENCE and len(schedule) < _MOST_STRETCHES:
                weights, waited = stretch(weights, fitting, rate), waited + 1
                found = scores(predict(weights, self._features[checking]), self._targets[checking])
                if found.get("loss", math.inf) < min(0.999 * least, 1.001 * least):
                    schedule += [rate] * waited
                    best, least, waited = weights, found["loss"], 0
        weights = first
        for rate in schedule:
            weights = stretch(weights, rows, rate)
        predictions = predict(weights, features)
        if not (schedule and np.isfinite(predictions).all()):
            raise TrainingError("The baseline diverged. Check the model and its loss.")
        if self._is_survival:
            return self._curves(
                rows, *(outputs_of(module, x) for x in (self._features[rows], features))
            )
        return predictions
