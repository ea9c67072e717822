"""A federation, a proposed run and each answer in plain words, for the site's operator."""

from collections.abc import Iterable, Mapping

from fedsim.clients.messages import ROW_SUM, SCALES, SCORE, TRAIN
from fedsim.data.population import Layout
from fedsim.deploy.envelopes import SiteQuestion
from fedsim.deploy.packing import plain
from fedsim.deploy.proposal import ANY_STATISTIC
from fedsim.deploy.site.data import SiteData
from fedsim.deploy.terms import DataTerms
from fedsim.plan import wording
from fedsim.plan.plan import Plan
from fedsim.plan.stages import StagedPlan

_SUMS = {
    TRAIN: "the model update of round {}",
    SCALES: "sum {} that measures the columns",
    ROW_SUM: "sum {} over the training rows",
    SCORE: "score {} of the held-out rows",
}
_STAGES: dict[object, str] = {
    None: "{}, noised",
    "keys": "a one-time public key for {}",
    "shares": "encrypted shares of its masks for {}",
    "input": "{}, noised and masked",
    "confirm": "its signature on the list of sites in {}",
    "unmask": "the shares that unmask the total of {}",
}


def as_lines(facts: Mapping[str, object]) -> str:
    return "\n".join(plain(f"{label}: {value}") for label, value in facts.items() if value)


def of_terms(terms: DataTerms, data: SiteData) -> dict[str, object]:
    layout = terms.layout
    return {
        **{f"Note {number}": note for number, note in enumerate(data.notes, 1)},
        "Columns, any of which a run may predict": ", ".join(layout.table_columns),
        "Examples": layout.array,
        "Usual outcome": _outcome(layout),
        "Adds nothing if that is": layout.target
        and ", ".join(["missing", *map(str, layout.declaration(layout.target).missing)]),
        "Examples from": terms.data.factory,
        "Sheet": terms.data.sheet,
        "Persons by": terms.data.person_column,
        "Scores groups by": terms.data.group_column,
        "Holds out": layout.test_after,
        "Public counts": f"{max(data.counts):,} in all"
        if layout.test_after
        else "{:,} to train on and {:,} held out".format(*data.counts),
    }


def of_plan(plan: StagedPlan, site: int) -> dict[str, object]:
    scenario, metadata, layout = plan.scenario, plan.metadata, plan.metadata.layout
    sums = sum(stage.max_calls for stage in plan.stages if site in plan.sites_in(stage))
    leaves = f"up to {sums:,} noised sums"
    if isinstance(plan, Plan):
        does = f"trains {wording.architecture(plan)}"
        if plan.sites[site].rounds and not plan.mode.boosts:
            leaves = f"{plan.sites[site].rounds:,} noised model updates, and {leaves}"
    elif scenario.analysis:
        named = [*scenario.analysis] == [ANY_STATISTIC]
        purpose = scenario.name if named else "; ".join(map(_analysis, scenario.analysis))
        does = f"takes noised sums of the columns below, which it says are for: {purpose}"
    else:
        does = "makes a synthetic table" if scenario.kind == "synthesis" else scenario.kind
    masked = "masked, so that only totals over the sites show" if plan.aggregation.masked else ""
    held_out = (name for name, rows in zip(metadata.names, metadata.rows, strict=True) if not rows)
    return {
        "What it does": does,
        "Outcome": scenario.trains and _outcome(layout),
        "Columns that it may read": ", ".join(layout.table_columns),
        "Sites that only test the model": ", ".join(held_out),
        "Code that it runs here": _listed(path for path in scenario.site_code if path),
        "What leaves this site": f"{leaves}, {masked or 'not masked'}",
        "The guarantee holds against": wording.holds_against(plan),
    }


def of_answer(question: SiteQuestion, stage: object) -> str:
    other = f"sum {{}} of the stage {question.purpose.removeprefix('query.')}"
    return _STAGES[stage].format(_SUMS.get(question.purpose, other).format(question.number))


def _outcome(layout: Layout) -> str:
    if layout.event:
        return f"{layout.target}, the time until {layout.event}"
    return layout.target and f"{layout.target} ({', '.join(layout.classes) or 'a number'})"


def _analysis(settings: Mapping[str, object]) -> str:
    given = (f"{key} = {each}" for key, each in settings.items() if key not in ("name", "kind"))
    return f"{settings['kind']}({_listed(given)})"


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))
