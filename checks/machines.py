"""Network namespaces that stand for machines. Each has a cable to the head's, and none has a way out."""

import json
import os
import subprocess
import sys
from pathlib import Path

from checks.programs import ROOT, missing, program, run
from tests.serving import until

HEAD = "10.77.0.1"


def run_isolated(module, *arguments, **variables):
    """Runs a module in new namespaces. The process namespace ends all that it starts, however it ends."""
    unshare = [program("unshare"), "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*unshare, program("ip"), "link", "add", "type", "veth"], capture_output=True).returncode:
        missing("this machine allows no network namespace with a virtual cable")
    program("nsenter")
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment.pop("RAY_ADDRESS", None)
    print(run(*unshare, sys.executable, "-m", module, *arguments, cwd=ROOT, env=environment | variables, timeout=850))


def become_head():
    ip = program("ip")
    assert all("UP" not in link["flags"] for link in json.loads(run(ip, "-json", "link"))), "this is no fresh namespace"
    run(ip, "link", "set", "lo", "up")
    run(ip, "address", "add", f"{HEAD}/32", "dev", "lo")
    forward(True)


def forward(on):
    """Whether the head passes packets on between the other machines."""
    Path("/proc/sys/net/ipv4/ip_forward").write_text(str(int(on)))


def add_machine(name, subnet):
    """Returns its address, and the words that make a command run on it."""
    ip, address, gateway = program("ip"), f"10.77.{subnet}.2", f"10.77.{subnet}.1"
    holder = subprocess.Popen([program("unshare"), "--net", "--uts", "sleep", "infinity"])
    until(lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "sleep\n")
    inside = [program("nsenter"), "--net", "--uts", "--target", str(holder.pid)]
    run(*inside, sys.executable, "-c", f"import socket; socket.sethostname({name!r})")
    run(ip, "link", "add", name, "type", "veth", "peer", "name", "eth0", "netns", holder.pid)
    run(ip, "address", "add", f"{gateway}/24", "dev", name)
    run(ip, "link", "set", name, "up")
    run(*inside, ip, "address", "add", f"{address}/24", "dev", "eth0")
    for device in ("lo", "eth0"):
        run(*inside, ip, "link", "set", device, "up")
    run(*inside, ip, "route", "add", "10.77.0.0/16", "via", gateway)
    return address, inside
