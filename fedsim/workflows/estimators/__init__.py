"""`fedsim.run` as scikit-learn estimators."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from fedsim.dp.discovery.labels import label_key
from fedsim.dp.randomness import SecretStream
from fedsim.errors import InputError
from fedsim.federation.model import Model
from fedsim.plan.scenario import Scenario
from fedsim.workflows.estimators.base import FederatedEstimator
from fedsim.workflows.estimators.labels import SLOTS, slots_of, spellings_in, spelt_as

# Below this many rows times epsilon no label stands out of the noise, so labels go to slots.
_LEAST_TO_FIND_CLASSES = 200


class FederatedClassifier(ClassifierMixin, FederatedEstimator):  # type: ignore[misc]
    """A classifier trained privately across sites. Each `fit` spends again, so give it a `budget`.

    Attributes:
        classes_: The declared classes, or those found under noise, sorted. They are spelt as in
            `y`, which is the analyst's own: `model_` holds only its own names for them.

    Example:
        >>> import fedsim
        >>> from sklearn.datasets import make_classification
        >>> X, y = make_classification(2000, random_state=0)
        >>> budget = fedsim.dp.Budget(epsilon=3, delta=1e-4)
        >>> classifier = fedsim.FederatedClassifier(epsilon=2, budget=budget).fit(X, y)
        >>> classifier.classes_.tolist(), round(budget.remaining.epsilon)
        ([0, 1], 1)
    """

    _task = "classification"

    def predict_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        """Gives the classes' probabilities.

        Args:
            X: Rows with the columns that were fitted. A DataFrame may have others besides.

        Returns:
            For each row, the probability of each of `classes_`.
        """
        check_is_fitted(self)
        found = self._apply(self.model_.predict_proba, X)[:, self._places]
        return found / found.sum(axis=1, keepdims=True) if self._slots else found

    def predict(self, X: ArrayLike) -> NDArray[np.generic]:
        """Gives the likeliest classes.

        Args:
            X: Rows with the columns that were fitted. A DataFrame may have others besides.

        Returns:
            One of `classes_` for each row.
        """
        likeliest = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[likeliest])

    def _targets(
        self, scenario: Scenario, labels: "pd.Series[Any]"
    ) -> "tuple[Scenario, pd.Series[Any]]":
        data, epsilon = scenario.data, scenario.privacy.epsilon or 3.0
        declared = data.columns.get(data.target or "")
        is_declared = (
            data.classes or data.positive is not None or (declared and declared.categories)
        )
        if not is_declared:
            check_classification_targets(labels.dropna().infer_objects().to_numpy())
        self._slots: dict[str, int] = {}
        if is_declared or len(labels) * epsilon >= _LEAST_TO_FIND_CLASSES:
            return scenario, labels
        if self.resume and not self.reproducible:
            raise InputError("A fit on so few rows can be resumed only if you declare classes.")
        seeded = SecretStream.from_seed(scenario.seed, "slots")
        slots = slots_of(spellings_in(labels), seeded if self.reproducible else SecretStream())
        warnings.warn(
            f"These rows are too few to find their classes under noise, so model_ has {SLOTS} "
            "numbered ones, and classes_ is read from y for you alone. Declare classes=[...].",
            stacklevel=3,
        )
        self._slots, slotted = slots, data.model_copy(update={"classes": tuple(range(SLOTS))})
        numbered = labels.map(lambda label: slots[label_key(label)], na_action="ignore")
        return scenario.model_copy(update={"data": slotted}), numbered

    def _adopt(self, model: Model, labels: "pd.Series[Any] | None") -> None:
        self._slots = {} if labels is None else self._slots
        if labels is not None and self._slots:
            self.classes_ = np.unique([*spellings_in(labels).values()])
            self._places = np.array([self._slots[label_key(each)] for each in self.classes_])
        else:
            classes = list(model.classes) if labels is None else spelt_as(labels, model)
            is_mixed = len({isinstance(each, str) for each in classes}) > 1
            unsorted = np.array(classes, object if is_mixed else None)
            self._places = np.arange(len(classes)) if is_mixed else np.argsort(unsorted)
            self.classes_ = unsorted[self._places]
        self.model_ = model

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = self.epsilon != np.inf
        return tags


class FederatedRegressor(RegressorMixin, FederatedEstimator):  # type: ignore[misc]
    """A regression trained privately across sites. Each `fit` spends again, so give it a `budget`.

    Example:
        >>> import fedsim
        >>> from sklearn.datasets import make_regression
        >>> X, y = make_regression(4000, 3, random_state=0)
        >>> fedsim.FederatedRegressor(epsilon=3).fit(X, y).score(X, y) > 0.8
        True
    """

    _task = "regression"

    def predict(self, X: ArrayLike) -> NDArray[np.float64]:
        """Gives the expected values.

        Args:
            X: Rows with the columns that were fitted. A DataFrame may have others besides.

        Returns:
            A value for each row, in the target's units.
        """
        check_is_fitted(self)
        return np.asarray(self._apply(self.model_.predict, X), np.float64)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = self.epsilon != np.inf
        return tags
