"""A deployment on a bad network, and under random kills. Each part fails if a promise is broken.

    cuts     training, a regression and a synthesis, through cuts, delay and two kinds of outage
    soak     random kills of sites, nodes, the link and the coordinator, in one run
    latency  a masked round over ten sites, against the delay of its exchanges
    large    a model of ten million weights, through cuts and delay

As root on Linux, the coordinator's machine and each site get a network namespace of their own,
with no route out. Otherwise all are on loopback. Either way the nodes reach the link through
`bad_line.py`.

Run: python benchmarks/resilience.py cuts|soak|latency|large
"""

import argparse
import hashlib
import os
import random
import shutil
import socketserver
import sqlite3
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import psutil
import tomli_w
from bad_line import BadLine

import fedsim
from fedsim.clients.messages import MASKING
from fedsim.deploy.address import LOOPBACK, free_port
from fedsim.deploy.envelopes import Reply, SiteRequest, content_of
from fedsim.deploy.packing import unpack
from fedsim.deploy.processes import Processes
from fedsim.deploy.proposal import Proposal
from fedsim.deploy.site.folder import SiteFolder
from fedsim.deploy.sockets import ask
from fedsim.plan.files import load_scenario, plain_values
from fedsim.plan.scenario import Scenario
from fedsim.secagg.identity import SIGNATURE_BYTES
from fedsim.workflows.deployment_rehearsal import Rehearsal, cast

HUB = "10.77.0.1"
ISOLATED = "FEDSIM_BENCHMARK_IS_ISOLATED"
COLUMNS = {"age": {"bounds": [20, 90]}, "pulse": {"bounds": [40, 100]}}
COLUMNS |= {"ward": {"categories": ["A", "B"]}}  # type: ignore[list-item]
POLICY = {"computations": ["training", "analysis", "synthesis"], "max_weights": 11_000_000}


class Witness:
    """Sits between a site and its node, and checks each release against the disk as it leaves."""

    def __init__(self, site: SiteFolder) -> None:
        self.site, self.replies, self.faults = site, 0, list[str]()
        self.released: dict[tuple[str, str, int], set[bytes]] = defaultdict(set)
        self.sendings = 0
        self.folder = shutil.copytree(site.node.path, f"{site.node.path}-seen")
        witness = self

        class Handler(socketserver.StreamRequestHandler):
            def handle(self) -> None:
                with suppress(OSError):
                    if envelope := self.rfile.read():
                        self.wfile.write(witness._see(envelope, ask(site.node.socket, envelope)))

        server = socketserver.ThreadingUnixStreamServer(f"{self.folder}/site.sock", Handler)
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def _see(self, envelope: bytes, reply: bytes) -> bytes:
        request = unpack(SiteRequest, envelope[SIGNATURE_BYTES:])
        for question, answer in zip(request.questions, unpack(Reply, reply).answers, strict=False):
            if content_of(question)[MASKING]["stage"] == "input" and not answer.failure:
                release = Proposal.read(request.proposal).run, question.purpose, question.number
                self.released[release].add(hashlib.sha256(answer.content).digest())
                self.sendings += 1
                self.check([release])
        self.replies += 1
        return reply

    def check(self, releases: Sequence[tuple[str, str, int]] = ()) -> None:
        """These releases, or else all so far, are in the ledger and were made only one way."""
        releases = releases or [*self.released]
        for run in {run for run, *_ in releases}:
            with closing(sqlite3.connect(self.site.runs / run / "ledger.sqlite", timeout=60)) as db:
                booked = {
                    (run, *each) for each in db.execute("SELECT purpose, number FROM releases")
                }
                (key,) = db.execute("SELECT id FROM run").fetchone()
            unbooked = {each for each in releases if each[0] == run} - booked
            self.faults += [f"{each} left unbooked" for each in unbooked]
            with closing(sqlite3.connect(self.site.path / "budget.sqlite", timeout=60)) as db:
                self.faults += [f"{run} left unpaid"] * (key not in "".join(db.iterdump()))
        self.faults += [
            f"{each} was made twice" for each in releases if len(self.released[each]) > 1
        ]


class Network(Rehearsal[Scenario]):
    """A rehearsal whose sites each sit in a namespace, if this process is in one of its own."""

    line: BadLine
    witnesses: Sequence[Witness] = ()
    namespaces: Sequence[int] = ()

    def start(self, name: str, *arguments: object) -> None:
        under = []
        if name.startswith("node") and self.witnesses:
            arguments = ("site", "node", self.witnesses[int(name[4:])].folder)
        if name.startswith(("site", "node")) and self.namespaces:
            under = ["nsenter", f"--net=/proc/{self.namespaces[int(name[4:])]}/ns/net"]
        self.processes.start(name, *arguments, environment=self.environment, under=under)

    def run(self, **changes: Any) -> Any:
        on_round, out = changes.pop("on_round", None), self.processes.folder / os.urandom(4).hex()
        scenario = load_scenario(changes.pop("scenario", self.cast.scenario), changes)
        return fedsim.deploy(self.cast.coordinator.path, scenario, out=out, on_round=on_round)

    def verdict(self) -> str:
        for witness in self.witnesses:
            witness.check()
            assert not witness.faults, witness.faults
        releases = sum(len(witness.released) for witness in self.witnesses)
        again = sum(witness.sendings for witness in self.witnesses) - releases
        return (
            f"{releases} releases, all booked before they left; {again} sent again, byte for byte"
        )


def namespace(stack: ExitStack, site: int) -> int:
    """A process that holds a new namespace, whose one route leads to the hub."""
    command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert stack.enter_context(holder).stdout.readline()  # type: ignore[union-attr]
    own, inside = f"10.77.1.{site + 1}", f"nsenter --net=/proc/{holder.pid}/ns/net"
    for line in (
        f"ip link add name site{site} type veth peer name line netns {holder.pid}",
        f"ip address add {HUB} peer {own} dev site{site}",
        f"ip link set site{site} up",
        f"{inside} ip address add {own} peer {HUB} dev line",
        f"{inside} ip link set line up",
    ):
        subprocess.run(line.split(), check=True)
    return holder.pid


@contextmanager
def network(*, sites: int, rows: int, witnessed: bool = True, **settings: Any) -> Iterator[Network]:
    with ExitStack() as stack:
        holders = [namespace(stack, site) for site in range(sites if ISOLATED in os.environ else 0)]
        processes = stack.enter_context(Processes())
        rng, files = np.random.default_rng(0), []
        for site in range(sites):
            age, ward = rng.uniform(20, 90, rows).round(1), rng.choice(["A", "B"], rows)
            ill = np.where(age + 15 * (ward == "A") + rng.normal(0, 9, rows) > 62, "yes", "no")
            table = {"age": age, "pulse": rng.normal(70, 9, rows).round(), "ward": ward, "ill": ill}
            files.append(processes.folder / f"hospital-{site}.csv")
            pd.DataFrame(table).to_csv(files[-1], index=False)
        data = {"files": files, "target": "ill", "classes": ["no", "yes"], "columns": COLUMNS}
        scenario = load_scenario({"data": data, "report": {"pages": False}}, settings)
        link, way = f"{LOOPBACK}:{free_port()}", f"{HUB if holders else LOOPBACK}:{free_port()}"
        parties = cast(scenario, processes.folder, policy=POLICY, runs=4, address=way, listen=link)
        stage = Network(parties, processes)
        stage.line, stage.namespaces = stack.enter_context(BadLine(way, link)), holders
        stage.witnesses = [*map(Witness, parties.sites)] if witnessed else ()
        stage.start_everything()
        print(f"{sites} sites, {'each in a namespace' if holders else 'on loopback'}", flush=True)
        yield stage


def cuts(arguments: argparse.Namespace) -> None:
    with network(sites=4, rows=2000, rounds=50) as stage:
        stage.line.set(delay=0.2, cuts=1 / 60)
        data = stage.cast.scenario.data.model_dump(exclude={"target", "classes"}, exclude_none=True)
        fit = {"name": "fit", "kind": "glm", "outcome": "ill", "features": ["age", "ward"]}
        plain = {"data": data, "report": {"pages": False}}
        for name, scenario in {
            "training": stage.cast.scenario,
            "regression": plain | {"analysis": [fit | {"family": "logistic"}]},
            "synthesis": plain | {"synthesis": {"rows": 1000}},
        }.items():
            ended, outages = threading.Event(), list[str]()
            saboteur = threading.Thread(target=_outages, args=(stage, ended, outages))
            before, started = stage.line.set(), time.monotonic()
            saboteur.start()
            try:
                result = stage.run(scenario=scenario)
            finally:
                ended.set()
                saboteur.join()
            counts = Counter(stage.line.set()) - Counter(before)
            sums = {sum([*site.releases().values()][-1].values()) for site in stage.cast.sites}
            if name == "training":
                assert [record.participants for record in result.rounds] == [4] * 50
            else:
                assert not any("dropped" in note for note in result.notes)
                assert all(len(sites) == 4 for sites in result.sites.values())
            assert len(outages) == 2 and len(sums) == 1
            print(
                f"{name}: {min(sums)} sums with all 4 sites in {time.monotonic() - started:.0f} s, "
                f"through {counts['cuts']} cuts in {counts['chunks']} chunks, "
                + " and ".join(outages),
                flush=True,
            )
        assert all(len(site.budget().entries()) == 3 for site in stage.cast.sites)
        print(stage.verdict())


def _outages(stage: Network, ended: threading.Event, done: list[str]) -> None:
    """Each begins just as a site's release is on its way."""

    def after_a_release() -> bool:
        before = len(stage.witnesses[0].released)
        while len(stage.witnesses[0].released) == before and not ended.wait(0.005):
            pass
        return not ended.is_set()

    if after_a_release():
        stage.processes.stop("link")
        time.sleep(30)
        stage.start_link()
        done.append("30 s with the link killed")
    if after_a_release():
        stage.line.set(silent=True)
        time.sleep(30)
        stage.line.set(silent=False)
        done.append("30 s of silence")


def soak(arguments: argparse.Namespace) -> None:
    """Under shared noise at three sites, any answer that one of them lost would lose the round."""
    rounds, rng = 2 * arguments.kills, random.Random(arguments.seed)
    settings = {"privacy.noise": "shared", "data.columns": None, "rounds": rounds}
    with network(sites=3, rows=2000, **settings) as stage:
        stage.line.set(delay=0.005)
        study, out = (stage.processes.folder / name for name in ("study.toml", "run"))
        study.write_text(tomli_w.dumps(plain_values(stage.cast.scenario)))
        run = ("deploy", "run", stage.cast.coordinator.path, study, "--out", out, "--resume")
        starts = {
            "site": stage.start_site,
            "node": stage.start_node,
            "link": lambda _: stage.start_link(),
            "coordinator": lambda _: stage.start("coordinator", *run),
        }
        starts["coordinator"](0)
        kills, started = Counter[str](), time.monotonic()
        while kills.total() < arguments.kills:
            if rng.random() < 0.85:  # or it comes while the last victim is still away
                due = sum(each.replies for each in stage.witnesses) + rng.randint(3, 9)
                stage.processes.wait_until(
                    lambda n=due: sum(w.replies for w in stage.witnesses) >= n
                )  # type: ignore[misc]
            time.sleep(rng.uniform(0, 0.05))
            assert not (out / "result.json").exists()
            kills[victim := rng.choice([*starts])] += 1
            starts[victim](rng.randrange(3))  # which kills the old process first
            stage.verdict()
        stage.processes.wait_until((out / "result.json").exists)
        result = fedsim.load_result(out)
        assert [record.participants for record in result.rounds] == [3] * rounds  # type: ignore[union-attr]
        assert all(len(site.budget().entries()) == 1 for site in stage.cast.sites)
        print(f"{kills.total()} kills ({dict(kills)}) in {time.monotonic() - started:.0f} s")
        print(f"all {rounds} rounds with all 3 sites, and one charge each; {stage.verdict()}")


def latency(arguments: argparse.Namespace) -> None:
    """A round needs two exchanges, each a round trip of 200 ms."""
    settings = {"rounds": 41, "training.calibrated": False}
    with network(sites=10, rows=500, witnessed=False, **settings) as stage:
        marks, own = [], psutil.Process()

        def on_round(record: Any) -> None:
            assert record.participants == 10
            family = (own, *own.children(recursive=True))
            marks.append((record.seconds, sum(sum(each.cpu_times()[:2]) for each in family)))
            if record.round == 21:
                stage.line.set(delay=0.1)

        stage.run(on_round=on_round)
    near, far = (statistics.median(wall for wall, _ in part) for part in (marks[1:21], marks[21:]))
    cpu = statistics.median(after - before for (_, before), (_, after) in pairwise(marks))
    print(f"a round with no delay: {near:.2f} s, and {cpu:.2f} CPU seconds over all processes")
    print(f"with 200 ms round trips: {far:.2f} s, or {far / 0.4:.2f} times its 0.4 s of exchanges")
    print(f"the delay adds {far - near:.2f} s, or {(far - near) / 0.2:.1f} round trips")
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    assert far <= 3 * 0.4


def large(arguments: argparse.Namespace) -> None:
    settings = {"model.hidden": [3160, 3160], "rounds": 1, "training.local_steps": 1}
    with network(sites=3, rows=200, **settings) as stage:
        stage.line.set(delay=0.1, cuts=1 / 60)
        result = stage.run()
        (record,), counts = result.rounds, stage.line.set()
        assert result.parameters >= 10**7 and record.participants == 3 and result.noised_score
        print(
            f"{result.parameters:,} weights: a round of {record.bytes / 1e6:.0f} MB in "
            f"{record.seconds:.0f} s; {counts['cuts']} cuts in {counts['chunks']} chunks in all"
        )
        print(stage.verdict())


def main() -> None:
    parts = {part.__name__: part for part in (cuts, soak, latency, large)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if ISOLATED not in os.environ and all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        isolate = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
        if subprocess.run([*isolate, "true"], capture_output=True).returncode == 0:
            os.execvpe(
                "unshare", [*isolate, sys.executable, *sys.argv], os.environ | {ISOLATED: "1"}
            )
    parts[arguments.part](arguments)


if __name__ == "__main__":
    main()
