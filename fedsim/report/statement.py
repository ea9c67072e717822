"""`model/statement.html`: the guarantee, for a review board or an auditor.

It is made from a `Statement` alone, which has no field for a site's name or an exact count.
"""

import math
from collections.abc import Sequence
from pathlib import Path

from fedsim.dp.accounting import attack_risk_at
from fedsim.federation.statement import Description, StatedGuarantee, Statement
from fedsim.report import guarantee
from fedsim.report.markup import shorten
from fedsim.report.page import Block, Facts, Figures, Heading, Notice, Text, write_page
from fedsim.report.wording import SCORE_NAMES, bound, counted, sentence

_MOST_NAMES = 60
# Up to this, the best membership attack is right less than three times in four.
_REASSURING_EPSILON = 1.0
_DETAIL = (
    "This folder names no site and gives no count of rows, nor anything worked out from one. A "
    "review board can ask the analyst for report.html and result.json, which were written beside "
    "it. They give each site's counts, sampling rate and noise, the masking, the epsilon achieved, "
    "and every release, to check with another accountant."
)


def write_statement(path: str | Path, statement: Statement) -> Path:
    privacy = statement.privacy
    scores = {
        f"{SCORE_NAMES.get(name, name)}, rounded": (
            f"{score.value:,.12g}",
            f"± {score.margin:,.12g} from noise and rounding",
        )
        for name, score in (statement.scores or {}).items()
    }
    blocks = [*guarantee.warnings(statement), *_promise(privacy)]
    blocks += [Figures({"Epsilon": guarantee.budget_figure(privacy), **scores})]
    if guarantee.is_noised(privacy):
        blocks += [Heading("The guarantee" if privacy.private else "Protection")]
        blocks += [Facts(guarantee.terms(privacy, if_replaced=_if_replaced(privacy)))]
    if privacy.private:
        blocks += [Heading("What an attacker could learn"), *_attack_limits(privacy)]
        blocks += [Heading("What is public"), _public(statement)]
        blocks += [Heading("What is not covered"), _limits(statement)]
        blocks += map(Text, statement.caveats)
    blocks += [
        Heading("The model"),
        _model(statement),
        Heading("Where the detail is"),
        Text(_DETAIL),
    ]
    return write_page(
        path,
        kind="Privacy statement",
        title=statement.name,
        lead=describe(statement),
        blocks=blocks,
    )


def describe(run: Description) -> str:
    target = shorten(run.target, 80)
    return sentence(f"{run.architecture} that predicts “{target}”, trained by {run.strategy}")


def _promise(privacy: StatedGuarantee) -> list[Block]:
    if not privacy.private:
        return []
    text = (
        f"Replacing any one {privacy.unit}'s values with a blank changes the chance of any outcome "
        f"by a factor of at most e to the power {bound(privacy.epsilon)} (epsilon), plus "
        f"{bound(privacy.delta)} (delta). Every figure on this page was declared or carries noise."
    )
    if privacy.epsilon > _REASSURING_EPSILON:
        return [Notice("Differentially private.", text)]
    plainly = f"Little can be learned from this model about any one {privacy.unit}'s values."
    return [Notice("Differentially private.", f"{plainly} {text}", "good")]


def _if_replaced(privacy: StatedGuarantee) -> str:
    """Group privacy: a replacement is two steps, to a blank and from it."""
    delta = privacy.delta * (1 + math.exp(min(privacy.epsilon, 700)))
    if delta >= 1:
        return "these two figures alone would promise nothing"
    return f"epsilon would be at most {bound(2 * privacy.epsilon)}, at delta {bound(delta)}"


def _attack_limits(privacy: StatedGuarantee) -> list[Block]:
    risk = attack_risk_at(epsilon=privacy.epsilon, delta=privacy.delta)
    text = (
        "These limits follow from epsilon and delta alone, so they hold for any method. The "
        "analyst's report has this run's own, which are usually much tighter."
    )
    return [*guarantee.attack_limits(privacy, risk), Text(text)]


def _public(statement: Statement) -> Facts:
    declared = "No column's range or categories were declared."
    if statement.declared_columns:
        declared = (
            f"That includes the range or categories of {_listed(statement.declared_columns)}."
        )
    counts = "people" if statement.privacy.unit == "person" else "rows"
    chosen = (
        "Where rows were dealt to sites or held out for scoring, a secret permutation chose them."
    )
    if statement.test_after:
        chosen = (
            f"Rows with {statement.test_after} were held out for scoring. Which those are, and how "
            "many, is protected too."
        )
    return Facts(
        {
            "The scenario": "Whatever it declares, which must not have been read off the private "
            f"rows. {declared}",
            "The files": "Each file's format and header.",
            "The sites": f"Which site holds a record, and each site's count of {counts}. They are "
            "not protected, though this folder does not show them.",
            "Nothing else": "Any kind of column, range, category, task or class that was not "
            f"declared was found under noise, and is paid for within epsilon. {chosen}",
        }
    )


def _limits(statement: Statement) -> Facts:
    limits = {
        "Patterns in general": "The model is meant to learn what holds across many rows. That can "
        "bear on anyone, whether or not they are in the data.",
        "Other releases": "Epsilon covers this one run. Other runs on the same rows add to it, and "
        "so does choosing these settings by their exact scores.",
        "Other files": "Only the folder that holds this page is covered. The analyst's report, "
        "result and checkpoint beside it are not.",
    }
    if statement.task == "custom":
        limits["The study's own code"] = (
            "A record is one item of a Dataset. Each item must come from that record alone, and "
            "any pretrained weights and tokenizer must be public."
        )
    if statement.partition_reads_labels:
        limits["The simulated sites"] = (
            "Rows were dealt to the sites by their labels, without noise. The guarantee starts "
            "once they have been dealt."
        )
    return Facts(limits)


def _model(statement: Statement) -> Facts:
    outcome = f"one of {_listed(statement.classes)}" if statement.classes else "a number"
    if statement.task == "custom" and not statement.classes:
        outcome = "whatever the study's own loss rewards"
    if statement.horizon:
        outcome = f"the time until {statement.event}, as a curve up to {statement.horizon:,.6g}"
    facts = {
        "Predicts": f"{statement.target}: {outcome}",
        "From": _listed(list(statement.columns)),
        "Form": sentence(f"{statement.architecture}; {counted(statement.parameters, 'parameter')}"),
        "Score": _scoring(statement),
    }
    return Facts({term: fact for term, fact in facts.items() if fact})


def _scoring(statement: Statement) -> str:
    if statement.scores is None:
        return "No score was released with this model."
    if not statement.scores:
        return "The held-out rows were too few to score the model through the noise."
    if not guarantee.is_noised(statement.privacy):
        return "From sums over held-out rows, with no noise."
    return (
        "From noised sums over held-out rows that training never saw, within the same epsilon. "
        "Each ± holds 19 times in 20, and leaves out the luck of which rows were held out."
    )


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(shorten(name, 60) for name in names[:_MOST_NAMES])
    return shown + (f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else "")
