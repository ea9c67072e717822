"""The public facts about a federation's data: all that a plan may depend on."""

from collections.abc import Sequence
from functools import cached_property
from operator import add
from typing import Self

from fedsim.data.dealing import Dealing
from fedsim.data.encoding import undeclared_columns
from fedsim.data.pool import Doubt
from fedsim.data.population import Layout, Population
from fedsim.errors import InputError
from fedsim.plan.scenario import Privacy
from fedsim.settings import Settings


class PublicMetadata(Settings):
    """Site names and sizes, and the form of the rows. Sizes count people if they are the unit.

    Args:
        names: The sites' names. A site's number is its place here.
        rows: Each site's count, less what it holds out.
        held_out_rows: Each site's count held out, which only training has. Under a split by
            date, both are its whole count.
        layout: The columns' kinds, and what is declared of them.
        discovered: What a simulation finds of the layout under noise. No cost may depend on it.

    Example:
        >>> def plan(metadata, privacy):
        ...     rows, bounds = sum(metadata.rows), metadata.layout.declaration("age").bounds
    """

    names: tuple[str, ...]
    rows: tuple[int, ...]
    held_out_rows: tuple[int, ...]
    layout: Layout
    discovered: tuple[Doubt, ...] = ()

    @classmethod
    def of(cls, rows: Population | Dealing, privacy: Privacy) -> Self:
        """Counts a simulation's rows.

        Args:
            rows: A population, whose layout counts as declared, or a dealing, which has doubts.
            privacy: The settings that name the unit.

        Returns:
            The public facts.
        """
        by_person, sites = privacy.unit == "person", len(rows.site_names)
        if by_person and isinstance(rows, Dealing) and rows.pool.layout.is_dataset:
            raise InputError(
                "A Dataset's unit is one item. To protect a person, make all their examples one "
                'item, and leave privacy.unit as "record".'
            )
        if by_person and rows.train.persons is None:
            raise InputError(
                'privacy.unit = "person" needs data.person_column, to tell whose row is whose.'
            )
        layout = rows.layout if isinstance(rows, Population) else rows.pool.layout
        is_dated = isinstance(rows, Dealing) and layout.test_after
        if is_dated and privacy.unit == "record" and rows.train.persons is not None:
            raise InputError(
                "With data.test_after and a person column, one row's date moves the person's other "
                'rows, so privacy.unit cannot be "record". Remove it or data.person_column.'
            )
        return cls(
            names=rows.site_names,
            rows=tuple(rows.train.counts(sites, persons=by_person).tolist()),
            held_out_rows=tuple(rows.test.counts(sites, persons=by_person).tolist()),
            layout=layout,
            discovered=() if isinstance(rows, Population) else rows.pool.doubts,
        )

    def with_layout(self, layout: Layout) -> Self:
        """Puts what was discovered in place of the stand-ins.

        Args:
            layout: The layout that was found.

        Returns:
            A copy with that layout.
        """
        return self.model_copy(update={"layout": layout})

    def unsplit(self) -> Self:
        """As a computation that holds nothing out has it."""
        whole = max if self.layout.test_after else add  # a split by date counts each row in both
        rows = tuple(map(whole, self.rows, self.held_out_rows))
        return self.model_copy(update={"rows": rows, "held_out_rows": (0,) * len(rows)})

    @property
    def needs_discovery(self) -> bool:
        """Whether anything of the columns is left undeclared."""
        return bool(self.discovered or undeclared_columns(self.layout))

    @cached_property
    def trainers(self) -> tuple[int, ...]:
        """The sites that have training rows."""
        return tuple(site for site, rows in enumerate(self.rows) if rows)

    def units(self, sites: Sequence[int], *, unit: str) -> int:
        """Counts units of privacy.

        Args:
            sites: The sites' numbers.
            unit: "record", "person" or "site".

        Returns:
            How many those sites train on.
        """
        return len(sites) if unit == "site" else sum(self.rows[site] for site in sites)
