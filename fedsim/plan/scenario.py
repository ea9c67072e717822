"""The scenario: everything that a user may set. `None` leaves a value to the planner."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from fedsim.data.settings import DataSettings, PartitionSettings
from fedsim.dp.sgd import settings as sgd
from fedsim.models.settings import ModelSettings
from fedsim.plan.clock import Clock
from fedsim.plan.faults import Faults
from fedsim.plan.stopping import Stopping
from fedsim.settings import Settings

MAX_ROUNDS = 100_000

# Two keys that say the same thing in different ways: a scenario gives at most one of each pair.
RIVALS = {
    "training": [("batch_size", "sampling_rate"), ("local_epochs", "local_steps")],
    "privacy": [("epsilon", "noise_multiplier")],
}


def _refuse_nan(value: float) -> float:
    if math.isnan(value):
        raise ValueError("give a positive number, or inf for no privacy, not nan.")
    return value


def _path_or_callable(value: Any) -> Any:
    if value is not None and not isinstance(value, str) and not callable(value):
        raise ValueError(f"give an import path such as 'my_module:name', not {value!r}.")
    return value


Epsilon = Annotated[float, Field(allow_inf_nan=True, gt=0), AfterValidator(_refuse_nan)]
Plugin = Annotated[Any, AfterValidator(_path_or_callable)]
ComputationTable = Annotated[Any, "its `kind`, as a class or an import path, and its fields"]
Positive = Annotated[float, Field(gt=0)]


class Training(Settings):
    """How each site trains. Under shared or central noise the optimizer runs on the server."""

    calibrated: bool | None = Field(
        default=None,
        description="Whitening, momentum on the server, clipping that ignores the label, and a "
        "last step for the slope and level. On for tables, unless the scenario says how to train.",
    )
    batch_size: sgd.BatchSize | None = Field(
        default=None, description="The expected size of a batch."
    )
    sampling_rate: sgd.SamplingRate | None = Field(
        default=None, description="Each unit's chance of being in a batch."
    )
    local_epochs: float | None = Field(
        default=None, gt=0, le=10_000, description="Passes over a site's rows each round."
    )
    local_steps: int | None = Field(default=None, ge=1, description="Steps each round.")
    learning_rate: sgd.LearningRate | None = Field(
        default=None,
        description="The peak rate. Setting it also turns the planner's own momentum, decay and "
        "averaging off.",
    )
    optimizer: sgd.OptimizerKind | None = Field(default=None, description="The update rule.")
    momentum: sgd.Momentum | None = Field(default=None, description="SGD's momentum.")
    weight_decay: sgd.WeightDecay = Field(
        default=0.0, description="As in torch's SGD and AdamW, applied after the noise."
    )
    warmup: sgd.Warmup = Field(
        default=0.0, description="The share of the run over which the rate rises."
    )
    decay: sgd.Decay | None = Field(default=None, description="How the rate falls over the run.")
    average_last: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="The share of the last rounds whose models are averaged.",
    )
    gradients: sgd.GradientMode | None = Field(
        default=None,
        description='With "opacus", Opacus finds all per-example gradients. It is slower.',
    )
    precision: sgd.Precision | None = Field(
        default=None,
        description='"bfloat16" multiplies convolutions and large dense layers in that type. '
        "Weights, clipping and noise stay in float32.",
    )
    class_weights: dict[str, Positive] = Field(
        default={}, description="A weight in the loss for each named class; the others have 1."
    )
    loss: Plugin = Field(
        default=None, description="A function of (outputs, targets) that gives each example's loss."
    )
    metrics: dict[str, Plugin] | None = Field(
        default=None,
        description="For a Dataset: functions by name, each of which gives every example a value, "
        "as a loss does. By default accuracy, where an example has one class.",
    )
    metric_bounds: dict[str, tuple[float, float]] | None = Field(
        default=None,
        description="What each metric is clipped to where it is shared under noise: by default 0 "
        "to 1, and 0 to 10 for `loss`.",
    )
    collate: Plugin = Field(
        default=None,
        description="For a Dataset: a function from a list of items to a batch. It is given each "
        "item alone.",
    )
    correction: Plugin = Field(
        default=None,
        description="A function of (weights, the round's starting weights), whose result is added "
        "to each gradient after clipping and noise.",
    )

    @property
    def own_metrics(self) -> dict[str, Any]:
        return self.metrics or {}

    @model_validator(mode="after")
    def _check_metrics(self) -> Self:
        if any(name == "loss" or each is None for name, each in self.own_metrics.items()):
            raise ValueError("each metric must be a function, under another name than 'loss'.")
        for name, (low, high) in (self.metric_bounds or {}).items():
            if name not in (*(self.metrics or ["accuracy"]), "loss"):
                raise ValueError(f"metric_bounds names {name!r}, which is not among the metrics.")
            if not 0 < high - low < math.inf:
                raise ValueError(
                    f"the metric_bounds of {name!r} must be a low and a higher number."
                )
        return self


class Strategy(Settings):
    """How the server picks sites and combines their updates."""

    name: Any = Field(
        default="fedavg",
        description="fedavg, fedprox, scaffold, fednova, feddyn, fedbuff, fedavgm, fedadam, "
        "fedyogi, median, trimmed_mean, krum, or the import path of a Flower `Strategy`.",
    )
    mu: float = Field(default=0.01, ge=0, description="FedProx's pull towards the global model.")
    server_learning_rate: sgd.LearningRate | None = Field(
        default=None, description="For fedavgm, fedadam, fedyogi, fedbuff and site-level privacy."
    )
    server_momentum: sgd.Momentum | None = Field(
        default=None,
        description="For fedavgm, fedadam, fedyogi and site-level privacy.",
    )
    options: dict[str, Any] = Field(
        default={}, description="Further arguments for the strategy's class."
    )
    client: Plugin = Field(
        default=None,
        description="A `ClientAlgorithm` for the sites to run. By default the strategy's own.",
    )
    needs_only_mean: bool = Field(
        default=False,
        description="Declares that your own strategy works from the weighted mean alone.",
    )
    weighting: Any = Field(
        default=None,
        description="size, uniform, power, capped, inverse_variance, a table of weights by site "
        "name, or the import path of a function of a site's public facts. By default size, less "
        "for the smallest of 20 or more sites in calibrated training with local noise.",
    )
    weight_power: float = Field(
        default=0.5, ge=0, le=4, description="The power of size, for `power`."
    )
    weight_cap: float | None = Field(
        default=None,
        gt=0,
        description="The most rows that count, for `capped`; by default the median.",
    )
    fraction: float = Field(
        default=1.0,
        gt=0,
        le=1,
        description="The share of the sites in each round; for fedbuff, of those at work at once.",
    )
    sampling: Literal["random", "cyclic"] | None = Field(
        default=None,
        description="Whether each cohort is drawn afresh, or the sites take turns in a public "
        "order. Cyclic by default with correlated noise, and otherwise random.",
    )
    buffer: int | None = Field(
        default=None,
        ge=1,
        description="For fedbuff: the updates in each round. By default a quarter of the sites at "
        "work, from 3 to 10.",
    )

    @property
    def built_in(self) -> str:
        """The name in lower case; or nothing for the user's own, which a site knows as custom."""
        is_own = not isinstance(self.name, str) or ":" in self.name or self.name == "custom"
        return "" if is_own else str(self.name).lower()


class Privacy(Settings):
    """The guarantee, over the whole run."""

    epsilon: Epsilon | None = Field(
        default=None, description="The target: 3 by default; inf for no DP."
    )
    noise_multiplier: float | None = Field(
        default=None,
        ge=0,
        le=1e6,
        description="The noise over the clip norm, in place of a target.",
    )
    delta: float | None = Field(
        default=None,
        gt=0,
        lt=1,
        description="The chance that the bound by epsilon fails: 1e-5 by default.",
    )
    clip_norm: float | None = Field(
        default=None, ge=1e-6, le=1e6, description="The most that one unit adds to a step."
    )
    unit: Literal["record", "person", "site"] = Field(
        default="record",
        description="What is protected. With a data.person_column it is a person by default.",
    )
    noise: Literal["local", "shared", "central"] = Field(
        default="local",
        description="Who adds the noise: each site all of its own, each site a share under the "
        "mask, or a trusted server.",
    )
    correlation: Literal["blt"] | None = Field(
        default=None,
        description="With site-level privacy and central noise, lets each round's noise cancel "
        "much of the earlier rounds' (DP-FTRL). Cohorts are then public, and masked.",
    )
    colluders: int = Field(
        default=1, ge=0, description="Sites that may side with the server, under shared noise."
    )
    site_epsilon: dict[str, Positive] = Field(
        default={}, description="A target of their own for named sites, under local noise."
    )
    max_sites_per_person: int = Field(
        default=1, ge=1, le=100, description="At how many sites one person's rows count."
    )
    max_rows_per_person: int | None = Field(
        default=None,
        ge=1,
        le=10**6,
        description="How many of one person's rows count at a site, in any run but training.",
    )
    clip_quantile: float | None = Field(
        default=None,
        gt=0,
        lt=1,
        description="With site-level privacy, moves the clip norm towards this quantile of the "
        "updates' norms.",
    )
    preprocessing_share: float | None = Field(
        default=None,
        gt=0,
        le=0.9,
        description="The share of epsilon for finding what was not declared.",
    )
    budget: str | None = Field(
        default=None,
        description="A budget file (`fedsim budget`) to charge the whole plan to first.",
    )


class SecureAggregation(Settings):
    """Masking, so that the server sees only sums."""

    enabled: bool | None = Field(
        default=None, description="On by default, unless a round has one site or a secret cohort."
    )
    threshold: int | None = Field(
        default=None, ge=2, description="The fewest survivors: two thirds of the cohort by default."
    )
    neighbours: int | None = Field(
        default=None, ge=2, description="Peers that each site masks with; derived by default."
    )


class Engine(Settings):
    """Where a simulation runs. Nothing here changes its guarantee."""

    name: Literal["auto", "ray", "local"] = Field(
        default="auto",
        description="Ray workers, or this process. With `auto`, this process unless Ray would save "
        "more time than it takes to start.",
    )
    workers: int | None = Field(
        default=None, ge=1, description="Ray workers: one a core by default."
    )
    address: str | None = Field(default=None, description="An existing Ray cluster's address.")
    device: str = Field(default="cpu", description='Where sites train: "cpu" or "cuda".')


class Report(Settings):
    """What a run measures and writes."""

    pages: bool = Field(default=True, description="Write report.html and model/statement.html.")
    threshold: float = Field(
        default=0.5,
        gt=0,
        lt=1,
        description="The probability at which the report calls a case positive.",
    )
    miss_cost: float | None = Field(
        default=None,
        ge=1e-6,
        le=1e6,
        description="How many false alarms cost as much as a missed positive. Sets the threshold.",
    )
    review_share: float | None = Field(
        default=None,
        gt=0,
        lt=1,
        description="The share of rows that can be reviewed. Sets the threshold.",
    )
    evaluate_every: int = Field(default=1, ge=1, description="Rounds between held-out scores.")

    @property
    def public_threshold(self) -> float:
        """The threshold as far as it needs no row, so that a release may depend on it."""
        return 1 / (1 + self.miss_cost) if self.miss_cost else self.threshold

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.threshold != 0.5) + bool(self.miss_cost) + bool(self.review_share) > 1:
            raise ValueError("give only one of threshold, miss_cost and review_share.")
        return self


class Range(Settings):
    """What `fedsim check` expects of accuracy, auc, average_precision, c_index, loss, r2, rmse,
    brier, calibration_slope, mean_predicted, mean_observed, epsilon, completed_rounds,
    aborted_rounds or dropouts."""

    min: float | None = Field(default=None, description="The least value that passes.")
    max: float | None = Field(default=None, description="The greatest value that passes.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("give min, max or both.")
        return self


_OF_TRAINING = (
    *("rounds", "callback", "model", "training", "strategy", "privacy.noise_multiplier"),
    *("privacy.clip_norm", "privacy.site_epsilon", "privacy.clip_quantile"),
    *("privacy.preprocessing_share", "privacy.correlation", "stopping", "clock"),
)


class Scenario(Settings):
    """One study: its data, model, training, strategy and guarantee.

    Attributes:
        data: The rows, and what is declared of them.
        partition: How one table is dealt among simulated sites.
        model: The network.
        training: How each site trains.
        strategy: How the server picks sites and combines their updates.
        privacy: The guarantee.
        secure_aggregation: The masking.
        stopping: When to stop early, and which round to keep.
        faults: Dropouts and poisoning to simulate.
        clock: How long simulated sites take.
        engine: Where a simulation runs.
        report: What a run measures and writes.

    Example:
        >>> from fedsim import Scenario
        >>> Scenario(rounds=5, privacy={"epsilon": 1}).kind
        'training'
    """

    name: str = Field(default="run", min_length=1, description="By default the file's name.")
    description: str = Field(default="", description="One line on what the scenario shows.")
    rounds: int | None = Field(default=None, ge=1, le=MAX_ROUNDS, description="Rounds of training.")
    seed: int = Field(
        default=0,
        ge=0,
        lt=2**63,
        description="Fixes the public choices: first weights, cohorts, faults and generated rows.",
    )
    round_timeout: float = Field(
        default=3600.0,
        gt=0,
        le=1e6,
        description="Seconds after which a silent site counts as dropped.",
    )
    callback: Plugin = Field(
        default=None, description="A function called with each round's record."
    )
    analysis: tuple[dict[str, object], ...] | None = Field(
        default=None,
        description="Statistics to release in place of a model. Each has a `name`, a `kind`, "
        "perhaps a `share` of the budget, and that statistic's arguments.",
    )
    synthesis: dict[str, object] | None = Field(
        default=None,
        description="A synthetic table to release in place of a model: its `method`, its `rows`, "
        "and that method's settings.",
    )
    computation: ComputationTable = Field(
        default=None,
        description="Your own `Computation` in place of a model: a table of its `kind`, as "
        "package.module:Class, and its fields.",
    )
    data: DataSettings = Field(default_factory=DataSettings)
    partition: PartitionSettings | None = None
    model: ModelSettings = Field(default_factory=ModelSettings)
    training: Training = Field(default_factory=Training)
    strategy: Strategy = Field(default_factory=Strategy)
    privacy: Privacy = Field(default_factory=Privacy)
    secure_aggregation: SecureAggregation = Field(default_factory=SecureAggregation)
    stopping: Stopping = Field(default_factory=Stopping)
    faults: Faults = Field(default_factory=Faults)
    clock: Clock = Field(default_factory=Clock)
    engine: Engine = Field(default_factory=Engine)
    report: Report = Field(default_factory=Report)
    expect: dict[str, Range] = Field(
        default={}, description="For `fedsim check`: a range for each named score, or for epsilon."
    )

    @property
    def kind(self) -> str:
        """What it runs: training, analysis, synthesis, or the import path of its computation."""
        if self.computation is not None:
            kind = self.computation["kind"]
            return kind if isinstance(kind, str) else f"{kind.__module__}:{kind.__qualname__}"
        return (
            "analysis" if self.analysis else "training" if self.synthesis is None else "synthesis"
        )

    @property
    def trains(self) -> bool:
        """Whether it makes a model."""
        return not self.analysis and self.synthesis is None and self.computation is None

    @property
    def site_code(self) -> tuple[Plugin, ...]:
        """The user's own parts that run at the sites, each None if it is not given."""
        training = self.training
        of_datasets = (training.collate, *training.own_metrics.values())
        return (
            *(self.model.factory, training.loss, training.correction, self.strategy.client),
            *of_datasets,
        )

    @model_validator(mode="after")
    def _protect_named_persons(self) -> Self:
        if self.data.person_column and "unit" not in self.privacy.model_fields_set:
            given = {key: getattr(self.privacy, key) for key in self.privacy.model_fields_set}
            # It stays unset, so that it follows the column if that is later overridden.
            privacy = Privacy.model_construct(set(given), **given, unit="person")
            object.__setattr__(self, "privacy", privacy)
        return self

    @field_validator("computation")
    @classmethod
    def _has_a_kind(cls, given: Any) -> Any:
        if given is not None and not (
            isinstance(given, dict) and isinstance(given.get("kind"), str | type)
        ):
            raise ValueError('it needs a kind, such as "package.module:Class".')
        return given

    @model_validator(mode="after")
    def _run_one_thing(self) -> Self:
        privacy, data = self.privacy, self.data
        if bool(self.analysis) + (self.synthesis is not None) + (self.computation is not None) > 1:
            raise ValueError("give only one of [[analysis]], [synthesis] and [computation].")
        if (privacy.max_rows_per_person or 1) > 1 and (self.trains or privacy.unit != "person"):
            raise ValueError(
                "privacy.max_rows_per_person is for a computation on people. Training uses all of "
                "a person's rows."
            )
        if self.trains:
            return self
        for key in _OF_TRAINING:
            section, _, name = key.rpartition(".")
            owner = getattr(self, section) if section else self
            default = type(owner).model_fields[name].get_default(call_default_factory=True)
            if getattr(owner, name) != default:
                raise ValueError(f"{key} is for training, and this scenario has none.")
        if privacy.unit == "site":
            raise ValueError('privacy.unit = "site" is for training, and this scenario has none.')
        if data.target is None and data.dataset is None and data.generate is None:
            object.__setattr__(self, "data", data.model_copy(update={"target": ""}))
        return self

    @model_validator(mode="after")
    def _refuse_rivals(self) -> Self:
        for section, pairs in RIVALS.items():
            for pair in pairs:
                if all(getattr(getattr(self, section), key) is not None for key in pair):
                    raise ValueError(f"{section}: give {pair[0]} or {pair[1]}, not both.")
        return self
