"""The [data] and [partition] sections of a scenario."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedsim.data.options import ReadingOptions
from fedsim.dp.schema import Column, Value
from fedsim.settings import Settings

Task = Literal["classification", "regression", "survival"]

DEFAULT_SITES = 5
MAX_SITES = 1_000_000
MAX_CLASSES = 1000
MAX_GROUPS = 200


class GenerateSettings(Settings):
    """A made-up table: standard normal features, labelled by a random teacher.

    Example:
        >>> from fedsim.data.settings import GenerateSettings
        >>> GenerateSettings(rows=1000, signal=2).features
        20
    """

    rows: int | None = Field(
        default=None,
        ge=1,
        description="Rows over all sites. By default the sum of partition.sizes, or 10,000.",
    )
    features: int = Field(default=20, ge=1, le=100_000, description="Columns, named x1, x2, ...")
    classes: int = Field(default=2, ge=2, le=MAX_CLASSES, description="Only for classification.")
    test_rows: int | None = Field(
        default=None,
        ge=0,
        description="Make this many more rows to test on, in place of holding any of `rows` out.",
    )
    signal: float | None = Field(
        default=None,
        ge=0,
        description="The deviation of the teacher's scores against the noise in the labels. "
        "With two classes, 1 allows an AUC near 0.8 and 2 near 0.92. By default there is no noise.",
    )
    label_noise: float = Field(
        default=0, ge=0, le=1, description="The share of labels swapped for a random row's."
    )
    nonlinearity: float = Field(
        default=0, ge=0, le=1, description="The share of the teacher that no linear model learns."
    )
    positive_rate: float | None = Field(
        default=None,
        gt=0,
        lt=1,
        description="The share of rows in the last class, or with the event.",
    )
    shift: float = Field(
        default=0, ge=0, le=100, description="The deviation of each feature's mean between sites."
    )
    different_site: str | None = Field(
        default=None, description="A site whose rows come from another population."
    )
    groups: dict[str, Annotated[float, Field(gt=0)]] | None = Field(
        default=None,
        min_length=1,
        description="Groups and their shares. All but the first come from another population.",
    )
    difference: float = Field(
        default=0.5,
        ge=0,
        le=2,
        description="How far that population's teacher is turned: 0 not at all, 1 to an unrelated "
        "one, 2 to the opposite. The means of its features also move by this deviation.",
    )
    rows_per_person: float | None = Field(
        default=None, ge=1, description="Rows belong to persons, who have this many on average."
    )


class DateSplit(Settings):
    """Holds out the rows that come later than a date.

    Example:
        >>> from fedsim.data.settings import DateSplit
        >>> print(DateSplit(column="seen", value="2024-01-01"))
        seen after 2024-01-01
    """

    column: str = Field(description="The column of dates, or of numbers such as years.")
    value: str | float = Field(
        description="The last date, time or number that is trained on. A date covers its whole day."
    )

    @field_validator("value", mode="before")
    @classmethod
    def _as_text(cls, value: object) -> object:
        if isinstance(value, bool):
            raise ValueError("give a date or a number, not true or false.")
        if not isinstance(value, str | date):
            return value
        for kind in (date, datetime):
            with suppress(ValueError):
                return kind.fromisoformat(str(value)).isoformat()
        raise ValueError(f"write a date as 2024-01-31, or give a number, not {value!r}.")

    def __str__(self) -> str:
        value = self.value if isinstance(self.value, str) else f"{self.value:.15g}"
        return f"{self.column} after {value}"


class DataSettings(ReadingOptions):
    """Where the rows come from, and what is publicly known about them.

    Example:
        >>> from fedsim.data.settings import DataSettings
        >>> DataSettings(files=["north.csv"], target="died", encoding="cp1251").test_fraction
        0.2
    """

    files: tuple[Path, ...] = Field(
        default=(), description="Tables: a site each, or pooled and split by column or partition."
    )
    dataset: str | None = Field(default=None, description="A named set; see `fedsim data`.")
    generate: GenerateSettings | None = Field(default=None, description="Make the rows up.")
    factory: str | Callable[[str], object] | None = Field(
        default=None,
        description="`package.module:function`, from a site's name to its map-style Dataset. It is "
        "called where that site runs, and [partition] names the sites.",
    )

    target: str | None = Field(default=None, description="The column to predict.")
    task: Task | None = Field(
        default=None,
        description="By default text, or at most 20 whole numbers, is classification.",
    )
    event: str | None = Field(
        default=None,
        description="For survival, whose target is a time: the column that is 1 if the event "
        "happened then, and 0 if the row was censored.",
    )
    horizon: float | None = Field(
        default=None,
        gt=1e-9,
        lt=1e18,
        description="For survival: the longest time to predict for. By default the target's upper "
        "bound, or else found under noise.",
    )
    classes: tuple[Value, ...] | None = Field(
        default=None,
        min_length=2,
        max_length=MAX_CLASSES,
        description="The target's classes, with the positive one last. By default, those found.",
    )
    positive: Value | tuple[Value, ...] | None = Field(
        default=None,
        description="The class or classes that count as positive, against the rest. For survival, "
        "the values of `event` that mean it happened.",
    )
    features: tuple[str, ...] | None = Field(
        default=None, min_length=1, description="The columns to learn from. By default all."
    )
    ignore: tuple[str, ...] = Field(default=(), description="Columns not to learn from.")
    site_column: str | None = Field(default=None, description="The column that names the site.")
    person_column: str | None = Field(
        default=None, description="The column that tells whose row it is."
    )
    group_column: str | None = Field(
        default=None, description="A column to score each group of. It stays a feature."
    )
    columns: dict[str, Column] = Field(
        default={}, description='Public knowledge by column; "*" is every other numeric one.'
    )

    test_fraction: float = Field(
        default=0.2, ge=0, lt=1, description="The share of each site's rows held out for scoring."
    )
    test_sites: tuple[str, ...] = Field(
        default=(), description="Sites held out whole, to test transfer."
    )
    test_after: DateSplit | None = Field(
        default=None, description="Hold out the later rows, in place of `test_fraction`."
    )

    @model_validator(mode="before")
    @classmethod
    def _an_event_means_survival(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and values.get("event") and not values.get("task"):
            return {**values, "task": "survival"}
        return values

    @model_validator(mode="after")
    def _check(self) -> Self:
        sources = [key for key in ("files", "dataset", "generate", "factory") if getattr(self, key)]
        if len(sources) > 1:
            raise ValueError(f"give one source of rows, not {' and '.join(sources)}.")
        if self.task == "regression" and (self.classes or self.positive is not None):
            raise ValueError("a regression target has no classes and no positive class.")
        if self.task == "survival" and self.classes:
            raise ValueError("a survival target has no classes. Name the event in positive.")
        if self.task != "survival" and (self.event or (self.horizon and not self.dataset)):
            raise ValueError('event and horizon are for task = "survival".')
        for key in ("site_column", "person_column", "event"):
            if self.target is not None and getattr(self, key) == self.target:
                raise ValueError(f"{self.target!r} cannot be both the target and the {key}.")
        return self


class PartitionSettings(Settings):
    """How one pool of rows is dealt to simulated sites.

    Example:
        >>> from fedsim.data.settings import PartitionSettings
        >>> PartitionSettings(kind="sizes", sizes=[900, 100]).site_names
        ('site-1', 'site-2')
    """

    kind: Literal["iid", "dirichlet", "label_sorted", "sizes"] = Field(
        default="iid", description="The rule. The two that read labels are outside the guarantee."
    )
    sites: int | None = Field(
        default=None,
        ge=1,
        le=MAX_SITES,
        description="How many. By default as many as `sizes` or `names`, or five.",
    )
    names: tuple[str, ...] | None = Field(
        default=None, min_length=1, description="By default site-1, site-2, ..."
    )
    alpha: float = Field(
        default=0.5, gt=0, description="dirichlet: the smaller, the fewer sites share a class."
    )
    shards: int = Field(
        default=1, ge=1, le=1000, description="label_sorted: runs of sorted rows for each site."
    )
    sizes: tuple[Annotated[float, Field(gt=0)], ...] | None = Field(
        default=None, min_length=1, description="sizes: each site's rows, or its share of them."
    )
    spread: float = Field(
        default=100,
        ge=1,
        description="sizes, when none are listed: they fall geometrically, and the first site is "
        "this many times the last.",
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.sizes and self.kind != "sizes":
            raise ValueError('sizes are for kind = "sizes".')
        counts = {self.sites or 0, len(self.names or ()), len(self.sizes or ())} - {0}
        if len(counts) > 1:
            raise ValueError(f"sites, names and sizes disagree on the count: {sorted(counts)}.")
        if self.names and len(set(self.names)) < len(self.names):
            raise ValueError("a site is named twice.")
        return self

    @property
    def site_names(self) -> tuple[str, ...]:
        """Each site's name, given or by default."""
        count = self.sites or len(self.sizes or ()) or DEFAULT_SITES
        return self.names or tuple(f"site-{number}" for number in range(1, count + 1))

    @property
    def reads_labels(self) -> bool:
        """Whether the dealing depends on the targets, and so is outside the guarantee."""
        return self.kind in ("dirichlet", "label_sorted")
