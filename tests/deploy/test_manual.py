"""The manual's set-up, word for word, from a wheel, by a user who is not root.

It runs in mount, network and process namespaces of its own, so its users and files go with it.
Three sites and the coordinator share one machine. The wheel's dependencies are borrowed, and two
stand-ins play `sudo` and `systemctl`, which runs each unit's command as the unit's user.
"""

import os
import re
import runpy
import shutil
import site
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import tomli_w

from fedsim.plan.files import plain_values

ROOT = Path(__file__).parents[2]
SITES = ("north", "south", "east")

SYSTEMCTL = r"""#!/bin/bash
for name in "${@:3}"; do
  unit=/etc/systemd/system/$name.service
  user=$(id -nu "$(sed -n 's/^User=//p' $unit)")
  command=$(sed -n 's/^ExecStart=//p' $unit)
  (cd / && exec runuser -u $user -- sh -c "umask 077; exec $command") >/srv/$name.log 2>&1 &
done
"""

MACHINE = r"""
set -eu
ip link set lo up
mount -t tmpfs -o mode=755 none /srv
mkdir /srv/upper /srv/work /srv/python /srv/bin /srv/home
mount -t overlay overlay -o lowerdir=/etc,upperdir=/srv/upper,workdir=/srv/work /etc
mkdir -p /etc/systemd/system
echo "127.0.0.1 link.example.org" >>/etc/hosts
cp -r "$GIVEN" /srv/given
install /srv/given/systemctl /srv/bin/
mkdir /srv/packages
mount --bind "$PACKAGES" /srv/packages
mount --bind "$PYTHON" /srv/python
useradd --home-dir /srv/home --shell /bin/bash operator1
cp /srv/given/*.whl /srv/home/
chown -R operator1 /srv/home /srv/given
own=(PATH=/srv/bin:/srv/python/bin:/usr/sbin:/usr/bin:/bin LD_LIBRARY_PATH=/srv/python/lib)
own+=(USER=operator1 HOME=/srv/home OMP_NUM_THREADS=1 PIP_NO_INDEX=1 PIP_NO_DEPS=1)
# Runs each line in a fresh login, where its predecessors' `cd` and `export` have left it.
: >/srv/session
while IFS= read -r line; do
  echo "$ $line"
  case $line in
    cd\ * | export\ *) echo "$line" >>/srv/session; continue ;;
    sudo\ *) who=root line=${line#sudo } ;;
    *) who=operator1 ;;
  esac
  runuser -u $who -- env -i "${own[@]}" bash -ec "cd; . /srv/session; $line" <<<y
done </srv/given/lines
"""


def steps_of_the_manual():
    page = (ROOT / "docs/deployment.md").read_text()
    blocks = re.findall(r"^ *```sh\n(.*?)^ *```$", page, flags=re.DOTALL | re.MULTILINE)
    return [textwrap.dedent(block).splitlines() for block in blocks]


def at_every_site(lines):
    return [
        line.replace("north", name).replace("patients", name) for name in SITES for line in lines
    ]


@pytest.mark.slow
@pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(shutil.which, ("unshare", "ip", "useradd", "runuser"))),
    reason="only root on Linux can make a machine of its own",
)
def test_an_ordinary_user_sets_up_a_federation_as_the_manual_says(study, tmp_path):
    packaging = runpy.run_path(ROOT / "tests/test_packaging.py")
    (given := tmp_path / "given").mkdir()
    shutil.copy(packaging["build"](packaging["checkout"](tmp_path / "source", "text"), "-w"), given)
    scenario = plain_values(study(given, sites=3))
    del scenario["data"]["files"]
    (given / "study.toml").write_text(tomli_w.dumps(scenario))
    (given / "systemctl").write_text(SYSTEMCTL)
    _, install, users, init, link, join, doctor, runs, other_outcome, audit = steps_of_the_manual()
    packages = f"/srv/fedsim/venv/lib/python3.{sys.version_info.minor}/site-packages"
    lines = [
        *install,
        f"echo /srv/packages >{packages}/borrowed.pth",
        *users,
        "cp /srv/given/*.csv /srv/given/study.toml /srv/fedsim",
        *at_every_site([*init, "cp north/card.json north.json"]),
        *link,
        "cp federation/federation.json .",
        *at_every_site(join),
        "for _ in {1..60}; do fedsim deploy status federation >/dev/null && break; sleep 3; done",
        *at_every_site(doctor),
        "sudo runuser -u fedsim-node -- fedsim site doctor north-node",
        "sudo ! runuser -u fedsim-node -- cat north.csv north/signing.key",
        *runs,
        *other_outcome,
        audit[0],
        audit[-1],
    ]
    (given / "lines").write_text("\n".join(lines) + "\n")
    places = {"GIVEN": given, "PYTHON": sys.base_prefix, "PACKAGES": site.getsitepackages()[0]}
    ran = subprocess.run(
        ["unshare", "--mount", "--net", "--pid", "--fork", "--mount-proc", "bash", "-c", MACHINE],
        env={"PATH": os.environ["PATH"], **places},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(ran.stdout)
    assert ran.returncode == 0 and "FAULT" not in ran.stdout
    assert ran.stdout.count("Private for each record") == 2
    assert ran.stdout.count("sent the model update of round 4, noised and masked") == 2
