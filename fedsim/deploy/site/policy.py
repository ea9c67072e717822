"""What a site will take part in. Only its own operator can change this."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from fedsim.data.settings import DataSettings
from fedsim.dp.guarantees import Guarantee
from fedsim.errors import InputError
from fedsim.plan.plan import Plan
from fedsim.plan.scenario import Scenario
from fedsim.plan.stages import StagedPlan
from fedsim.settings import Settings

BUILT_IN = ("training", "analysis", "synthesis")


class Policy(Settings):
    """The cap over all runs is the site's budget file, whose terms never change."""

    approval: bool = Field(
        default=False, description="Whether each run waits for `fedsim site approve`."
    )
    unit: Literal["record", "person", "site"] = Field(
        default="record", description="What every run must protect: record, person or site."
    )
    person_column: str | None = Field(
        default=None, description="The column that tells whose row it is, if a federation uses one."
    )
    column_names: tuple[str, ...] | None = Field(
        default=None, description="The columns' names, if the table has no header."
    )
    sites_per_person: int = Field(
        default=1,
        ge=1,
        description="Shared noise must cover a person with rows at this many sites.",
    )
    max_run_epsilon: float | None = Field(
        default=None,
        gt=0,
        description="The most that one run may cost. By default all that is left.",
    )
    max_run_delta: float = Field(
        default=1e-5, gt=0, lt=1, description="A run with a larger delta is priced at this one."
    )
    noise: tuple[Literal["local", "shared"], ...] = Field(
        default=("local",),
        description='The noise modes allowed. "shared" trusts the masking and the other sites.',
    )
    min_noise_multiplier: float = Field(
        default=0.3, gt=0, description="The least noise in a training step, over the clip norm."
    )
    min_colluders: int = Field(
        default=1,
        ge=0,
        description="Shared noise must stand this many sites siding with the server.",
    )
    masking: bool = Field(default=True, description="Whether every answer must be masked.")
    min_cohort: int = Field(
        default=3, ge=2, description="The fewest sites in a masked round. Over half must finish it."
    )
    computations: tuple[str, ...] = Field(
        default=("training",),
        description="What may be run: training, analysis, synthesis, vertical, and installed "
        "computations as package.module:Class.",
    )
    models: tuple[Literal["linear", "mlp", "cnn", "boosted"], ...] = Field(
        default=("linear", "mlp", "cnn", "boosted"), description="The built-in models allowed."
    )
    code: tuple[str, ...] = Field(
        default=(),
        description="Installed factories of models and data, losses, metrics, collations, "
        "corrections and client halves that a run may choose, as package.module:name.",
    )
    weights: tuple[Path, ...] = Field(
        default=(), description="Files of public starting weights that a run may choose."
    )
    max_weights: int = Field(
        default=10_000_000, ge=1, le=50_000_000, description="The most weights in a model."
    )
    max_steps: int = Field(default=1_000_000, ge=1, description="The most training steps in a run.")
    max_values: int = Field(
        default=500_000_000, ge=1, description="The most numbers in the table once it is encoded."
    )

    def check_terms(self, data: DataSettings) -> None:
        """Only the site can say what a person is, and what its own columns are called."""
        for key, own, agreed in (
            ("person_column", self.person_column, data.person_column),
            ("column_names", self.column_names, data.names),
        ):
            if own != agreed:
                raise InputError(
                    f"The federation reads tables with {key} = {agreed!r:.300}, but the site's "
                    f"policy has {own!r}. Set it in site.toml only if it is true of the table."
                )
        if data.factory is not None and data.factory not in self.code:
            raise InputError(
                f"The federation loads each site's examples by {data.factory!r:.100}. If you trust "
                "that code, list it under `code` in site.toml."
            )
        if self.unit == "record" and data.test_after and data.person_column:
            raise InputError(
                'With data.test_after, a policy with a person_column needs unit = "person".'
            )
        if self.unit == "person" and self.person_column is None:
            raise InputError('A policy with unit = "person" needs a person_column.')

    def check_scenario(self, scenario: Scenario) -> None:
        """What can be refused before any plan is made. Raises InputError, as do the others."""
        privacy, model = scenario.privacy, scenario.model
        kind = scenario.kind
        # A computation that is called "training" would be a module of that name, and imported.
        listed = kind in self.computations and (scenario.computation is None) == (kind in BUILT_IN)
        self._require("computations", listed, f"is of the kind {kind!r:.100}")
        self._require("unit", privacy.unit == self.unit, f"protects each {privacy.unit}")
        self._require("noise", privacy.noise in self.noise, f"has {privacy.noise} noise")
        stands = privacy.noise != "shared" or privacy.colluders >= self.min_colluders
        self._require("min_colluders", stands, f"stands {privacy.colluders} colluders")
        # In one sum with one noise, a person at k sites costs more than k times one site's price.
        spread = privacy.max_sites_per_person
        covers = privacy.noise != "shared" or spread >= self.sites_per_person
        self._require("sites_per_person", covers, f"has max_sites_per_person = {spread}")
        built_in = not scenario.trains or model.factory is not None or model.kind in self.models
        self._require("models", built_in, f"trains a model of the kind {model.kind}")
        for path in scenario.site_code:
            self._require("code", path is None or path in self.code, f"needs {path!r:.100}")

    def check_plan(self, plan: StagedPlan, site: int) -> None:
        masked = plan.aggregation.masked
        if not plan.noised:
            raise InputError("The run adds no noise, and nothing leaves a site without it.")
        if masked or self.masking:
            self.check_cohort(plan.aggregation.cohort_size or len(plan.metadata.names))
        self._require("masking", masked or not self.masking, "is not masked")
        if not isinstance(plan, Plan):
            return
        own = plan.sites[site]
        noise, steps = own.costs.round.noise_multiplier, own.rounds * own.steps.steps
        enough = not own.rows or noise >= self.min_noise_multiplier
        self._require("min_noise_multiplier", enough, f"has a noise multiplier of {noise:.3g}")
        self._require("max_steps", steps <= self.max_steps, f"takes {steps:,} steps")

    def check_kind(self, kind: str) -> None:
        self._require("computations", kind in self.computations, f"is of the kind {kind!r}")

    def check_price(self, price: Guarantee) -> None:
        self._require("unit", price.unit == self.unit, f"protects each {price.unit}")
        self._require("max_run_delta", price.delta <= self.max_run_delta, f"has {price}")
        self.check_cost(price.epsilon, delta=price.delta)

    def check_cohort(self, size: int) -> None:
        self._require("min_cohort", size >= self.min_cohort, f"has a cohort of {size}")

    def check_cost(self, epsilon: float, *, delta: float) -> None:
        within = self.max_run_epsilon is None or epsilon <= self.max_run_epsilon
        self._require("max_run_epsilon", within, f"costs epsilon {epsilon:.4g} at delta {delta:g}")

    def check_values(self, values: int) -> None:
        self._require("max_values", values <= self.max_values, f"encodes {values:,} numbers")

    def check_weights(self, weights: int) -> None:
        self._require("max_weights", weights <= self.max_weights, f"has {weights:,} weights")

    def _require(self, key: str, holds: bool, fact: str) -> None:
        if not holds:
            value = self.model_dump(mode="json")[key]
            raise InputError(f"The run {fact}, but the site's policy has {key} = {value!r}.")
