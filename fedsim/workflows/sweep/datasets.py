"""A sweep's runs on Datasets, which are scored by the mean of each metric over held-out items."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy.special import stdtrit

from fedsim.data.datasets import Factory, open_dataset
from fedsim.data.population import Population, Rows
from fedsim.federation.result import ItemScores
from fedsim.plan.scenario import Scenario
from fedsim.workflows import baselines
from fedsim.workflows.sweep.journal import Parts


class _Interleaved:
    """All the sites' Datasets as one: item `i` of site `s` is number `i * sites + s`."""

    def __init__(self, factory: Factory, names: Sequence[str], _: str) -> None:
        opened = {str(site): open_dataset(factory, name) for site, name in enumerate(names)}
        # As attributes, their generators are found and seeded however many sites there are.
        self._sites, self._count = SimpleNamespace(**opened), len(names)
        self._length = self._count * max(map(len, opened.values()))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> object:
        item, site = divmod(index, self._count)
        return getattr(self._sites, str(site))[item]


def pooled(scenario: Scenario, population: Population) -> tuple[Scenario, Population]:
    """One site with every item, in the order that they had."""
    names, factory = population.site_names, scenario.data.factory
    assert factory is not None

    def numbered(rows: Rows) -> Rows:
        return replace(rows, features=rows.features * len(names) + rows.sites[:, None])

    data = scenario.data.model_copy(update={"factory": partial(_Interleaved, factory, names)})
    rows = replace(population, train=numbered(population.train), test=numbered(population.test))
    return scenario.model_copy(update={"data": data}), baselines.pooled(rows)[0]


def scores(
    population: Population, items: ItemScores, *, left_out: str | None, whole: bool = True
) -> dict[str, Any]:
    """Over each site, and over all if the scores are `whole`. The `items` are the held-out ones."""
    names, test = population.site_names, population.test
    table = replace(items, sites=test.sites).table()
    if left_out is not None:
        table = table[table.index == names.index(left_out)]
    by_site = table.groupby(level=0)
    columns = by_site.mean().reindex(range(len(names)))
    columns["held_out_rows"] = by_site.size().reindex(columns.index, fill_value=0)
    columns["training_rows"] = population.train.counts(len(names))
    table = table.dropna(axis=1, how="all")
    kept = [*table, "held_out_rows", "training_rows"]
    found: dict[str, Any] = {
        "sites": Parts(names=names, columns={name: columns[name].tolist() for name in kept}),
        "metrics": table.mean().to_dict() if whole else {},
    }
    if left_out is not None:
        means, margins = (
            table.mean(),
            table.sem() * stdtrit(np.maximum(table.count() - 1, 1), 0.975),
        )
        found["left_out"] = {"rows": len(table)}
        for end, limits in (("lower", means - margins), ("upper", means + margins)):
            found["left_out"] |= {f"{name}_{end}": limit for name, limit in limits.items()}
    return found
