"""Flower's own `flower-supernode` as a site's node. It runs whatever bundle the link gives it."""

import json
import os
import sys
from pathlib import Path
from typing import NoReturn

from fedsim.deploy.address import LOOPBACK, free_port
from fedsim.deploy.flower.environment import QUIET
from fedsim.deploy.site.node_folder import NodeFolder


def run_stock(folder: NodeFolder) -> NoReturn:
    """Becomes `flower-supernode`."""
    programs = Path(sys.executable).parent
    options = {
        "--superlink": folder.address(),
        "--root-certificates": folder.authority,
        "--auth-supernode-private-key": folder.key,
        "--node-config": f"socket={json.dumps(str(folder.socket), ensure_ascii=False)}",
        "--host": LOOPBACK,
        "--port": free_port(),
    }
    arguments = [str(each) for pair in options.items() for each in pair]
    environment = {"FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.2", **os.environ, **QUIET}
    if proxy := folder.proxy():
        environment |= {"https_proxy": proxy, "no_proxy": LOOPBACK}
    environment["PATH"] = os.pathsep.join([str(programs), *os.get_exec_path()])
    os.execvpe("flower-supernode", ["flower-supernode", *arguments], environment)
