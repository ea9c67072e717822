"""What scikit-learn asks of a fitted estimator, without the second that importing it takes."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedsim.errors import InputError

if TYPE_CHECKING:
    from sklearn.utils import Tags


class FittedEstimator(ABC):
    """Lets a trained model be scored, inspected, and made the last step of a Pipeline."""

    @property
    @abstractmethod
    def classes(self) -> tuple[object, ...]:
        """In the order of the probabilities' columns; or none."""

    @property
    @abstractmethod
    def columns(self) -> tuple[str, ...]:
        """The names of the columns that it reads."""

    @property
    @abstractmethod
    def horizon(self) -> float | None:
        """The time that a survival model predicts for."""

    @abstractmethod
    def predict(self, rows: NDArray[np.generic]) -> NDArray[np.generic]: ...

    @property
    def classes_(self) -> NDArray[np.generic]:
        """The classes, which scikit-learn's scores take to be sorted."""
        if not (classes := self.classes):
            raise AttributeError("A regression has no classes.")
        if len(set(map(type, classes))) > 1:
            return np.array(classes, object)
        if ((array := np.array(classes))[:-1] > array[1:]).any():
            raise InputError(
                f"The classes {classes!r:.200} are not in sorted order, so scikit-learn's scores "
                "would mistake them. Use fedsim.FederatedClassifier.from_model(model)."
            )
        return array

    @property
    def feature_names_in_(self) -> NDArray[np.object_]:
        """The names of the columns that it reads."""
        return np.array(self.columns, object)

    @property
    def n_features_in_(self) -> int:
        """How many columns it reads."""
        return len(self.columns)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Scores the predictions exactly, which the guarantee does not cover.

        Args:
            X: Rows, as `predict` takes them.
            y: Their targets.
            sample_weight: A weight for each row.

        Returns:
            The accuracy, or for a regression R².
        """
        from sklearn.metrics import accuracy_score, r2_score

        if self.horizon:
            raise InputError("A survival model has no accuracy or R². Its run reports c_index.")
        metric = accuracy_score if self.classes else r2_score
        return float(metric(y, self.predict(X), sample_weight=sample_weight))  # type: ignore[arg-type]

    def fit(self, *_: object, **__: object) -> NoReturn:
        """Refuses, since a silent no-op would let a cross-validation score the training rows.

        Returns:
            Nothing: it raises InputError.
        """
        raise InputError(
            "This model is already trained. To train anew use fedsim.FederatedClassifier or "
            "FederatedRegressor. To keep it as it is, wrap it in sklearn.frozen.FrozenEstimator."
        )

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_clone__(self) -> Self:
        return self

    def __sklearn_tags__(self) -> "Tags":
        from sklearn.utils import ClassifierTags, InputTags, RegressorTags, Tags, TargetTags

        classifies = bool(self.classes)
        return Tags(
            estimator_type="classifier" if classifies else "regressor",
            target_tags=TargetTags(required=True),
            classifier_tags=ClassifierTags() if classifies else None,
            regressor_tags=None if classifies else RegressorTags(),
            input_tags=InputTags(allow_nan=True, string=True, categorical=True),
        )
