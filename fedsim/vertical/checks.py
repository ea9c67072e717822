"""What stops a call before anything is charged, the charge, and the analyst's notes.

The checks read the exact rows, as the reader does. They may stop a run, and never shape one.
"""

import math
from dataclasses import replace
from functools import partial
from typing import get_args

import numpy as np

from fedsim.data.discovery import CLASSES_SHARE, exact_layout
from fedsim.data.encoding.fitting import undeclared_columns
from fedsim.data.pool import has_target
from fedsim.data.population import Layout
from fedsim.data.splits import Mask
from fedsim.data.tables import check_target
from fedsim.dp.budget.budget import Spendable
from fedsim.dp.discovery import OTHER
from fedsim.dp.events import Event
from fedsim.errors import InputError
from fedsim.vertical.holder import DISCOVERY_SHARE, exact_encoder, targets_of, too_many_classes
from fedsim.vertical.intersection import Join
from fedsim.vertical.mechanisms import PartyTerms
from fedsim.vertical.parts import Party
from fedsim.vertical.tables import named_errors

LEAST_SHARED = 50
# A third label with fewer rows than both of these is a slip, which the noise will hide.
LEAST_IN_CLASS, LEAST_SHARE_IN_CLASS = 5, 0.005
_DEVIATIONS_TO_FIND = 9  # by which the rows must outnumber the noise, for their classes to show


def check_columns(name: str, party: Party, *, is_holder: bool) -> Layout:
    """Tries the reading and the encoding with no noise, and gives the layout that they used."""
    pool = party.pool
    with named_errors(name):
        if not isinstance(pool.targets, np.ndarray):
            check_target(pool.targets, pool.layout.target, pool.data, {"Its table": len(pool)})
        layout = exact_layout(pool)
        if is_holder:
            _check_labels(party, layout)
        table = party.table(layout)
        texts = [each for each in undeclared_columns(layout) if layout.columns.get(each) == "text"]
        if 0 < len(table.columns) == sum(table[each].nunique() > len(table) / 2 for each in texts):
            raise InputError(
                "No column has values that recur, so there is nothing to learn from. Leave the "
                "party out, or ignore its identifiers and free text."
            )
        exact_encoder(layout, table, targets_of(pool, layout))
    return layout


def _check_labels(holder: Party, layout: Layout) -> None:
    targets = holder.pool.targets_by(layout)
    _, counts = np.unique(targets[has_target(targets)], return_counts=True)
    if len(counts) < 2:
        raise InputError(
            f"The target {layout.target!r} is the same in every row, so there is nothing to learn."
        )
    common = counts >= max(LEAST_IN_CLASS, LEAST_SHARE_IN_CLASS * len(targets))
    is_declared = "classes" not in holder.pool.doubts
    if len(layout.classes) > 2 and (is_declared or common.sum() > 2):
        raise too_many_classes(layout.target, len(layout.classes))


def check_shared(name: str, holder: str, *, shared: int, fitted: int) -> None:
    """`fitted` counts those of the shared people who are in the signal group."""
    if shared < LEAST_SHARED or not fitted:
        raise InputError(
            f"{name} and {holder} have {shared:,} people in common, and need at least "
            f"{LEAST_SHARED} to train on. Check that both write the key alike: 007 is not 7."
        )


def check_classes(name: str, holder: Party, terms: PartyTerms, *, told: Mask) -> None:
    noise = terms.fit_filter().noise_multiplier(DISCOVERY_SHARE * CLASSES_SHARE / 2)
    if "classes" in holder.pool.doubts and (~told).sum() < _DEVIATIONS_TO_FIND * noise:
        raise InputError(
            f"{name} has too few people to find the target's classes at this epsilon. "
            "List them with --classes, or for a quantity pass --task regression."
        )


def check_deployable(terms: PartyTerms) -> None:
    if math.isinf(terms.cap):
        raise InputError("Nothing leaves a site without noise. Give a finite epsilon and cap.")


def checked_join(join: Join) -> Join:
    if join not in get_args(Join):
        raise InputError(f'join must be "private" or "plain", not {join!r}.')
    return join


def check_private(budget: Spendable | None, *, private: bool) -> None:
    if budget is not None and not private:
        raise InputError("A budget cannot cover a run with no noise, or a reproducible one.")


def charge(
    budget: Spendable | None,
    cost: Event,
    purpose: str,
    *,
    key: str | None = None,
    dry_run: bool = False,
) -> None:
    """Charges `cost` for one person, whose values are replaced at every party.

    A blank row is one such replacement, so a budget that protects blanks takes the same cost.
    """
    if budget is None:
        return
    spend = partial(
        budget.spend, description=f"{purpose}, taking the keys as public", unit="person", key=key
    )
    try:
        spend(replace(cost, neighbours="replace"), dry_run=dry_run)
    except InputError:
        spend(replace(cost, neighbours="blank"), dry_run=dry_run)


def notes_on(name: str, party: Party, exact: Layout, found: Layout) -> tuple[str, ...]:
    """What was skipped in a party's table, and where discovery differs from the exact rows."""
    raw = party.pool.raw_features
    assert raw is not None
    raw.notes.clear()  # of the kinds that were only tried
    party.table(found)
    notes = [*party.pool.notes, *raw.notes]
    for column, kind in exact.columns.items():
        if kind != found.columns[column]:
            notes.append(
                f"{column!r} looks like {kind}, but under noise was found to be "
                f"{found.columns[column]}. Declare its kind in --schema."
            )
    if blank := np.isnan(targets_of(party.pool, found)).sum():
        notes.append(f"{blank:,} rows have no {found.target!r} to learn from, and count as blank.")
    if OTHER in found.classes:
        notes.append(f"Labels too rare to find are called {OTHER}. Name them with --classes.")
    return tuple(f"{name}: {note}" for note in notes)
