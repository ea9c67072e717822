import uuid

import numpy as np
import pandas as pd
import pytest
from flwr.app import Message, RecordDict

from fedsim.clients import messages as wire
from fedsim.clients import requests
from fedsim.clients.journal import Journal
from fedsim.clients.training.scorecard import scorecard_for
from fedsim.data.encoding import unmeasured_encoder
from fedsim.deploy.coordinator.grid import SiteGrid
from fedsim.deploy.coordinator.sites import RemoteSites
from fedsim.deploy.envelopes import SiteRequest
from fedsim.deploy.proposal import Proposal
from fedsim.deploy.site.folder import SiteFolder
from fedsim.deploy.site.site import Site
from fedsim.deploy.sums import Contexts
from fedsim.dp.ledger_file import LedgerFile
from fedsim.dp.sgd import get_weights
from fedsim.federation.secure_grid import MaskedRound
from fedsim.plan.files import load_scenario
from fedsim.plan.learner import module_of
from fedsim.plan.model_queries import WEIGHTS, HeldOutScore
from fedsim.plan.planner import make_plan
from fedsim.secagg import Server, design_graph, messages
from fedsim.workflows.deployment import deploy
from fedsim.workflows.deployment_rehearsal import cast

NAMES = ("north", "south", "east", "west")


def write_study(folder, *, sites=4, rows=300, **overrides):
    """A table for each site, in which age and ward decide the outcome."""
    rng, files = np.random.default_rng(0), []
    for name in NAMES[:sites]:
        age, ward = rng.uniform(20, 90, rows).round(1), rng.choice(["A", "B"], rows)
        ill = age + 15 * (ward == "A") + rng.normal(0, 5, rows) > 62
        table = {"patient": np.arange(rows) // 2, "age": age, "ward": ward}
        table |= {"pulse": rng.normal(70, 9, rows).round(), "ill": np.where(ill, "yes", "no")}
        table["patient"] = [f"{name}-{number}" for number in table["patient"]]
        files.append(folder / f"{name}.csv")
        pd.DataFrame(table).to_csv(files[-1], index=False)
    columns = {
        "age": {"bounds": [20, 90]},
        "pulse": {"bounds": [40, 100]},
        "ward": {"categories": ["A", "B"]},
    }
    data = {"files": files, "target": "ill", "ignore": ["patient"], "columns": columns}
    data |= {} if "data.target" in overrides else {"classes": ["no", "yes"]}
    return load_scenario({"rounds": 4, "data": data, "privacy": {"epsilon": 2.0}}, overrides)


class Local:
    """A federation whose sites are objects of this process. It is their transport too.

    `before(site, number)` is called ahead of each envelope, and `after` may swap each reply.
    """

    def __init__(self, parties, folder):
        self.cast, self.folder = parties, folder
        self.sites = dict(enumerate(map(Site, parties.sites)))
        self.exchanges, self.heard = 0, []
        self.before, self.after = lambda site, number: None, lambda site, reply: reply

    def deliver(self, envelopes, *, timeout, optional=()):
        self.exchanges += 1
        replies = {}
        for site, envelope in envelopes.items():
            self.before(site, self.exchanges)
            if site in self.sites:
                self.heard.append(self.sites[site].handle(envelope))
                replies[site] = self.after(site, self.heard[-1])
        return {site: reply for site, reply in replies.items() if reply is not None}

    def kill(self, site):
        if site in self.sites:
            self.sites.pop(site).close()

    def restart(self, site):
        self.kill(site)
        self.sites[site] = Site(SiteFolder(self.cast.sites[site].path))

    def run(self, out=None, overrides=None, **options):
        scenario = load_scenario(self.cast.scenario, {"report.pages": False, **(overrides or {})})
        out = self.folder / (out or uuid.uuid4().hex)
        options = {"patience": 0, **options}
        return deploy(self.cast.coordinator.path, scenario, out=out, transport=self, **options)

    def released(self, site):
        """What the site's own ledger holds of its latest run."""
        return next(reversed(self.cast.sites[site].releases().values()), {})

    def spent(self, site):
        return self.cast.sites[site].budget().spent.epsilon


class Coordinator:
    """A coordinator with the real key, whose every message a test can choose."""

    def __init__(self, parties, transport, overrides=None, *, run=None):
        folder, scenario = parties.coordinator, load_scenario(parties.scenario, overrides)
        self.federation = folder.federation
        self.sites = RemoteSites(folder.federation, folder.signing_key, transport, patience=120)
        metadata = self.sites.metadata(self.federation.terms.layout_for(scenario))
        self.plan = make_plan(scenario, metadata, deployed=True)
        self.proposal = Proposal.of(self.plan, run=run or uuid.uuid4().hex)

    def refusal(self, **changes):
        """Site 0's objection to the proposal with these fields changed, if it has one."""
        text = Proposal.model_construct(**dict(self.proposal) | changes).model_dump_json()
        return self.sites.ask({0: SiteRequest(proposal=text)}, timeout=120)[0].refusal

    def send(self, requests):
        grid = SiteGrid(self.sites, self.plan, self.proposal, Journal())
        replies = grid.send_and_receive(requests, timeout=120)
        return sorted(replies, key=lambda reply: reply.metadata.src_node_id)

    def reason(self, request):
        (reply,) = self.send([request])
        assert reply.has_error(), "the site answered"
        return reply.error.reason

    def questions(self, number=1, *, purpose=wire.TRAIN, cohort=None):
        layout, content = self.plan.metadata.layout, RecordDict()
        encoder = unmeasured_encoder(layout)
        content[wire.ARRAYS] = wire.pack({wire.VALUES: get_weights(module_of(self.plan, encoder))})
        if purpose == wire.SCORE:
            public = {WEIGHTS: wire.unpack(content[wire.ARRAYS][wire.VALUES])}
            score = HeldOutScore(cells=scorecard_for(encoder, bins=2).size, bins=2)
            content = requests.Request([score], [1.0], public).content()
        self.encoder, everyone = encoder, range(len(self.plan.sites))
        return [Message(content, s, purpose, group_id=str(number)) for s in cohort or everyone]

    def play_until(self, stage, questions=None, *, context=None, threshold=None):
        """Plays a round honestly up to this stage, and returns that stage's requests."""
        questions, aggregation = questions or self.questions(), self.plan.aggregation
        threshold = threshold or aggregation.threshold_for(len(questions))
        self.server = Server(
            context=context or Contexts(self.federation, self.proposal).new(questions[0]),
            cohort=[each.metadata.dst_node_id for each in questions],
            threshold=threshold,
            design=design_graph(
                cohort_size=len(questions), threshold=threshold, colluders=0, complete=True
            ),
            confirm=aggregation.confirms_survivors,
        )
        masked = MaskedRound(self.server, weight_key=wire.WEIGHT)
        while self.server.stage != stage:
            masked.receive(self.send(masked.requests(questions)))
            self.server.advance()
        return masked.requests(questions)

    def body(self, kind, message, key="request"):
        site = message.metadata.dst_node_id if key == "request" else message.metadata.src_node_id
        data, round_id = message.content[wire.MASKING][key], self.server.terms.round_id()
        return messages.unpack(kind, data, site=site, round_id=round_id)

    def rewritten(self, message, body):
        site = message.metadata.dst_node_id
        round_id = b"" if isinstance(body, messages.KeysRequest) else self.server.terms.round_id()
        message.content[wire.MASKING]["request"] = messages.pack(body, site=site, round_id=round_id)
        return message


@pytest.fixture(scope="module", autouse=True)
def _without_waiting_for_the_disk():
    """A round is some thirty commits, and no test here cuts the power."""
    connect = LedgerFile._connect

    def unsynced(self, **options):
        db = connect(self, **options)
        db.execute("PRAGMA synchronous = OFF")
        return db

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LedgerFile, "_connect", unsynced)
        yield


@pytest.fixture(scope="session")
def study():
    return write_study


@pytest.fixture(scope="session")
def in_process():
    return Local


@pytest.fixture(scope="session")
def coordinator():
    return Coordinator


@pytest.fixture(scope="session")
def federate(tmp_path_factory):
    """Makes a `Local` federation, from a scenario or from overrides of the usual one."""

    def make(scenario=None, *, policy=None, runs=1, **study):
        folder = tmp_path_factory.mktemp("federation")
        scenario = scenario or write_study(folder, **study)
        return Local(cast(scenario, folder, policy=policy, runs=runs), folder)

    return make
