"""From a proposal to the plan that a site agrees to, and its price. No row is read here.

So each refusal follows from public facts and the site's policy, and can be told to the coordinator.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from fedsim.boosting.ensemble import most_weights
from fedsim.core.execution import dearest
from fedsim.data.encoding import Encoder, unmeasured_encoder
from fedsim.data.encoding.columns import CategoryEncoding
from fedsim.deploy.federation import Federation
from fedsim.deploy.proposal import Proposal, plan_of
from fedsim.deploy.site.offer import IF_TABLE_CHANGED
from fedsim.deploy.site.policy import Policy
from fedsim.dp import accounting
from fedsim.dp.budget import Budget
from fedsim.dp.guarantees import Guarantee
from fedsim.errors import InputError
from fedsim.plan.learner import module_of
from fedsim.plan.plan import Plan
from fedsim.plan.stages import StagedPlan
from fedsim.plan.units import RUN_NEIGHBOURS

MAX_CELLS = 1 << 20  # of one column's axis


@dataclass(frozen=True, kw_only=True)
class Consent:
    """Each method raises InputError to refuse. `weights` has the policy's files by digest."""

    federation: Federation
    site: int
    counts: tuple[int, int]
    policy: Policy
    weights: Mapping[str, Path]
    device: str

    def plan(self, proposal: Proposal) -> StagedPlan:
        metadata, site = proposal.census, self.site
        if metadata.names != self.federation.names:
            raise InputError("The proposal's sites are not those of the federation.")
        self.federation.table_terms.check(metadata.layout)
        self.policy.check_scenario(proposal.scenario())
        plan = plan_of(proposal)
        if metadata.layout.is_dataset and not isinstance(plan, Plan):
            raise InputError("The site holds a Dataset, which has no columns to analyse.")
        splits = (self.counts, (0, self._units)) if isinstance(plan, Plan) else [(self._units, 0)]
        if (metadata.rows[site], metadata.held_out_rows[site]) not in splits:
            raise InputError(f"The proposal misstates the site's counts. {IF_TABLE_CHANGED}")
        self.policy.check_plan(plan, site)
        if plan.digest != proposal.plan_digest:
            raise InputError(
                "The site derives another plan. Both must run the same fedsim version."
            )
        if not isinstance(plan, Plan):
            return plan
        plan = self._localised(plan, proposal.weights)
        # The widest that it can be: by the time that the true one arrives, the site has paid.
        self.check_encoder(plan, unmeasured_encoder(metadata.layout, rows=sum(metadata.rows)))
        return plan

    def price(self, plan: StagedPlan, budget: Budget) -> Guarantee:
        """The whole plan's cost to the site's worst-off unit, at a delta that the site accepts.

        Training and held-out units are disjoint within a run, so it is the greater of their costs.
        Every unit is charged that, so the sum over runs holds whichever side each was on.
        """
        delta = min(plan.delta, self.policy.max_run_delta)
        parts = (plan.planned_events(self.site), plan.held_out_events(self.site))
        epsilon = max(accounting.epsilon(each, delta=delta) for each in parts)
        self.policy.check_cost(epsilon, delta=delta)
        moved = [(*parts[0], *parts[1])] if plan.metadata.layout.test_after else []
        events, unit = dearest(budget, parts, moved=moved, delta=delta), plan.scenario.privacy.unit
        return Guarantee(
            epsilon=epsilon, delta=delta, neighbours=RUN_NEIGHBOURS, unit=unit, events=events
        )

    def check_encoder(self, plan: Plan, encoder: Encoder) -> None:
        """Any encoder is private, since gradients are clipped after it. This one must also work
        on any rows, and fit in memory."""
        layout = plan.metadata.layout
        fits = encoder.layout == layout and bool(encoder.columns) != bool(
            layout.is_dataset or (layout.array and not encoder.binned)
        )
        for column in encoder.sources:
            fits &= column.column in layout.feature_columns
            fits &= not isinstance(column, CategoryEncoding) or column.axis.size <= MAX_CELLS
        fits &= len(encoder.columns) <= len(layout.feature_columns)
        fits &= (encoder.baseline is not None) == bool(layout.event)
        if not fits or not (width := int(np.prod(encoder.input_shape)) + layout.is_dataset):
            raise InputError("The encoder does not fit the run's columns.")
        self.policy.check_values(width * max(self._units, 1))
        model = plan.scenario.model
        if model.is_boosted:
            self.policy.check_weights(most_weights(len(layout.feature_columns), encoder.outputs))
            return
        # A built-in model is sized without any memory. A factory is the operator's own choice.
        unloaded = _with_model(plan, weights=None)
        with nullcontext() if model.factory else torch.device("meta"):
            module = module_of(unloaded, encoder)
        # A pretrained network's frozen weights never travel.
        counted = (
            each for each in module.parameters() if each.requires_grad or not layout.is_dataset
        )
        self.policy.check_weights(sum(each.numel() for each in counted))

    @property
    def _units(self) -> int:
        """In all. A split by date counts each in both parts."""
        return self.federation.table_terms.units(self.counts)

    def _localised(self, plan: Plan, weights: str | None) -> Plan:
        if weights is not None and weights not in self.weights:
            raise InputError(
                f"The run starts from weights with the SHA-256 {weights}, and no file in the "
                "site's policy has it."
            )
        plan = _with_model(plan, weights=self.weights[weights] if weights else None)
        engine = plan.scenario.engine.model_copy(update={"device": self.device})
        return replace(plan, scenario=plan.scenario.model_copy(update={"engine": engine}))


def _with_model(plan: Plan, *, weights: Path | None) -> Plan:
    model = plan.scenario.model.model_copy(update={"weights": weights})
    return replace(plan, scenario=plan.scenario.model_copy(update={"model": model}))
