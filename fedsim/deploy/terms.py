"""How every site reads and splits its table: agreed once, so that no run can vary it.

A coordinator free to choose the kinds, the values that count as missing or the split could read
exact figures off a site's row counts and errors, and pay nothing for them. It may choose any agreed
column as the outcome, since that changes no count and can raise no error.
"""

from typing import Any, Literal, Self

from pydantic import Field

from fedsim.data.datasets import dataset_layout
from fedsim.data.discovery import layout_of_sample
from fedsim.data.loading import deal_rows
from fedsim.data.pool import Doubt, horizon_of
from fedsim.data.population import Layout
from fedsim.data.settings import DataSettings
from fedsim.data.shuffling import Shuffle
from fedsim.deploy.outcomes import AS_READ, Positive, chosen_outcome, is_same_outcome, with_outcome
from fedsim.dp.schema import EVERY_OTHER_NUMBER, Column, renamed
from fedsim.errors import InputError
from fedsim.plan.scenario import Scenario
from fedsim.settings import Settings

# Where a simulation finds its rows. A site has its own table instead.
_SIMULATED = {"files", "dataset", "generate", "site_column"}
_OF_THE_OUTCOME = ("target", "task", "event", "classes", "positive")
# A run may use fewer columns, declare other bounds, categories and horizons, and hold sites out.
_OPEN = {"features", "ignore", "columns", "horizon", "test_sites", *_OF_THE_OUTCOME}
_OF_THE_SPLIT = ("test_fraction", "test_after")


class PartyAgreement(Settings):
    """The terms of a federation whose sites hold different columns. Its `kind` reads them."""

    kind: Literal["vertical"]
    settings: dict[str, Any]


class DataTerms(Settings):
    """Any target in the `layout` is the usual outcome, and is one more column to other runs."""

    data: DataSettings
    layout: Layout
    seed: int = Field(ge=0, lt=2**63)  # of the split of persons, which all sites must share
    # What a rehearsal found of the layout under noise, which each of its runs pays for.
    discovered: tuple[Doubt, ...] = ()

    @classmethod
    def of(cls, scenario: Scenario, layout: Layout | None = None) -> Self:
        """The layout comes from the scenario's sample of rows, or else from its declarations."""
        data = scenario.data
        if data.factory is not None:
            if not isinstance(data.factory, str):
                raise InputError('Deployed sites need data.factory as "package.module:function".')
            layout = dataset_layout(data)
        elif data.target is None and not (data.dataset or data.generate):
            data = data.model_copy(update={"target": ""})
        if layout is None and (data.files or data.dataset or data.generate):
            layout = layout_of_sample(deal_rows(data, scenario.partition, Shuffle(seed=0)).pool)
        layout = layout or _declared_layout(data)
        return cls(data=_reading(data), layout=layout, seed=scenario.seed)

    def units(self, counts: tuple[int, int]) -> int:
        """A site's in all. A split by date counts each in both parts."""
        return max(counts) if self.layout.test_after else sum(counts)

    def layout_for(self, scenario: Scenario) -> Layout:
        """The layout of a run of this scenario. Raises InputError if it breaks the terms."""
        data = _reading(scenario.data)
        if self.layout.is_dataset and not scenario.trains:
            raise InputError("The sites hold Datasets, which have no columns to analyse.")
        if not scenario.trains and not data.target:
            data = data.model_copy(update={key: getattr(self.data, key) for key in _OF_THE_SPLIT})
        # Sites can also score the groups of any feature, and a run need not score any.
        unjoined = not (data.group_column and self.data.group_column)
        if unjoined or data.group_column in self.layout.columns:
            data = data.model_copy(update={"group_column": self.data.group_column})
        for key in sorted(DataSettings.model_fields.keys() - _OPEN):
            if getattr(data, key) != getattr(self.data, key):
                raise InputError(
                    f"data.{key} is {getattr(data, key)!r}, but the sites joined with "
                    f"{getattr(self.data, key)!r}. Restore it, or prepare a new federation."
                )
        layout, _ = self._outcome(data)
        if scenario.trains and not (layout.target or layout.is_dataset):
            raise InputError(
                f"Name the column to predict in data.target: {', '.join(layout.columns):.500}."
            )
        own = ("features", "ignore", "columns", "horizon")
        if layout != self.layout or any(getattr(data, k) != getattr(self.data, k) for k in own):
            layout = self._narrowed(layout, data)
        self.check(layout)
        return layout

    def positive_for(self, scenario: Scenario) -> Positive:
        """What sites must be told beside the layout, to read a run's own outcome."""
        return self._outcome(_reading(scenario.data))[1]

    def check(self, layout: Layout) -> None:
        """Raises InputError unless rows read under the terms fit this layout just as they are."""
        usual = is_same_outcome(layout, self.layout)
        agreed = self.layout if usual else with_outcome(self.layout, layout)
        free = ("columns", "declared", "horizon")
        fixed = layout.model_copy(update={key: getattr(agreed, key) for key in free})
        known = layout.columns.items() <= agreed.columns.items()
        if fixed != agreed or not known or not (layout.feature_count or layout.is_dataset):
            raise InputError("The columns or classes are not those that the sites joined with.")
        for name in (*layout.columns, layout.target):
            new, old = layout.declaration(name), agreed.declaration(name)
            if (new.missing, new.kind) != (old.missing, old.kind):
                raise InputError(
                    f"data.columns changes how {name!r} is read (its kind or missing values), "
                    "which the sites fixed when they joined. Prepare a new federation for that."
                )

    def _outcome(self, data: DataSettings) -> tuple[Layout, Positive]:
        """All the agreed columns, around the outcome that these settings name."""
        usual = {key: [None, "", getattr(self.data, key)] for key in _OF_THE_OUTCOME}
        usual["target"] += [self.layout.target]
        usual["task"] += [self.layout.task]
        if all(getattr(data, key) in same for key, same in usual.items()):
            return self.layout, None
        if data.event and data.event == self.data.event:
            if data.positive not in usual["positive"]:
                raise InputError(
                    f"data.positive is {data.positive!r}, but the sites joined with "
                    f"{self.data.positive!r} for {data.event!r}. Restore it."
                )
            data = data.model_copy(update={"positive": None})
        return chosen_outcome(self.layout, data)

    def _narrowed(self, agreed: Layout, data: DataSettings) -> Layout:
        from fedsim.data.reading import find_column

        header = (*agreed.feature_columns, agreed.target)
        left_out = (*self.data.ignore, *filter(None, [data.person_column, agreed.event]))
        if data.test_after and data.test_after.column not in header:
            left_out += (data.test_after.column,)
        if data.group_column and data.group_column not in header:
            left_out += (data.group_column,)

        def column(name: str) -> str:
            return find_column(name, (*header, *left_out), context="The federation")

        used = set(map(column, data.features or (*header, *self.data.ignore)))
        used -= {*map(column, data.ignore), agreed.target, agreed.event, data.person_column}
        if unread := used - set(header):
            raise InputError(f"The sites joined without {min(unread)!r}, so no run can use it.")
        columns = {name: kind for name, kind in agreed.columns.items() if name in used}
        if agreed.array and len(used) < len(agreed.feature_columns):
            raise InputError("The sites hold arrays, so a run cannot leave columns out.")
        declared = renamed(data.columns, column)
        if not is_same_outcome(agreed, self.layout):  # these two have changed places
            moved = {self.layout.target, agreed.target} & agreed.declared.keys()
            declared = {name: agreed.declared[name] for name in sorted(moved)} | declared
            declared |= {self.layout.event: AS_READ} if self.layout.event else {}
        kept = (*used, agreed.target, agreed.event, EVERY_OTHER_NUMBER)
        declared = {name: each for name, each in declared.items() if name in kept}
        changes = {"columns": columns, "declared": declared}
        if agreed.event:
            timed = data.model_copy(update={"columns": declared})
            return agreed.model_copy(
                update={**changes, "horizon": horizon_of(timed, agreed.target)}
            )
        return agreed.model_copy(update=changes)


def _reading(data: DataSettings) -> DataSettings:
    if data.dataset is not None:
        from fedsim.data.named import data_set

        data = data_set(data.dataset).with_defaults(data, partitioned=True)
    made_up = {"group_column"} if data.generate else set()
    return DataSettings.model_validate(data.model_dump(exclude=_SIMULATED | made_up))


def _declared_layout(data: DataSettings) -> Layout:
    """For a coordinator who holds no rows, not even made-up ones."""
    import pandas as pd

    from fedsim.data.tables import table_pool

    target = data.columns.get(data.target or "")
    needs_no_classes = data.task in ("regression", "survival") or data.target == ""
    classes = data.classes or (target.categories if target else None)
    features = {name: data.columns.get(name, Column()) for name in data.features or data.columns}
    features.pop(EVERY_OTHER_NUMBER, None)
    if not features or not (classes or needs_no_classes):
        raise InputError(
            "The sites' columns must be agreed in advance. Point data.files at a sample (made-up "
            "rows will do), or give each column in [data.columns], and for any data.target its "
            'data.classes (or task = "regression").'
        )
    # A table made of the declarations is laid out by the same rules as a real one.
    examples = {"number": 0.5, "text": "text", "date": pd.Timestamp(0)}
    row: dict[str, object] = {name: "" for name in (*data.ignore, data.person_column) if name}
    for name, column in features.items():
        row[name] = examples[column.kind or ("text" if column.is_text else "number")]
    row |= {data.event: 1} if data.event else {}
    if split := data.test_after:
        row[split.column] = examples["date" if isinstance(split.value, str) else "number"]
    labelled = [row | {data.target: value} for value in classes or (0.5, 1.5)]
    table = pd.DataFrame(labelled if data.target else [row, row])
    plain = data.model_copy(update={"site_column": None, "group_column": None, "names": None})
    table = table.assign(**{data.person_column: "someone"} if data.person_column else {})
    layout = layout_of_sample(table_pool({"data.columns": table}, plain))
    return layout.model_copy(update={"names": data.names})
