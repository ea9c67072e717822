"""What each site would score by personalising a sweep's federated model."""

import numpy as np

from fedsim.data.population import Population, fingerprint
from fedsim.errors import InputError
from fedsim.federation import metrics
from fedsim.federation.model import Model
from fedsim.workflows import baselines
from fedsim.workflows.personalising import combined, why_not, without_shared
from fedsim.workflows.personalising.own_models import OwnModels, own_models
from fedsim.workflows.sweep.tables import OWN_BLEND, PERSONALISED

_SCORES = ("auc", "accuracy", "r2", "rmse")


class Personalising:
    """Keeps the sites' own models for the next run on the same rows, since they need no other."""

    def __init__(self) -> None:
        self._rows: object = None
        self._own: dict[int, OwnModels] = {}

    def scores(self, shared: Model, population: Population, seed: int) -> dict[str, list[float]]:
        """Each site's, on its held-out rows: personalised, and by that blend with no shared model.

        Averaging and blending gain something by themselves, for which joining gets no credit.
        """
        if why_not(shared):
            return {}
        if (rows := (fingerprint(population), population.layout, seed)) != self._rows:
            self._rows, self._own = rows, {}
        count, found = len(population.site_names), dict[str, list[float]]()
        for site in np.intersect1d(population.train.sites, population.test.sites).tolist():
            own = baselines.alone(population, site)
            if site not in self._own:
                self._own[site] = own_models(own.train, population.layout, seed=seed)
            models, asked = self._own[site], own.test.features
            try:
                batches = combined(shared, own.train, models).batches(asked, allow_drift=True)
            except InputError:  # the run's spending must still be recorded
                continue
            predictions = {PERSONALISED: np.concatenate([*batches])}
            if models.models:
                predictions[OWN_BLEND] = without_shared(models, asked)
            for kind, each in predictions.items():
                for name, score in metrics.scores(each, own.test.targets).items():
                    if name in _SCORES:
                        found.setdefault(f"{kind}_{name}", [np.nan] * count)[site] = score
        return found
