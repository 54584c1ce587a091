"""Runs a command in a network namespace that has only loopback, and tells what it tried to reach.

No packet can leave. A proxy on loopback records HTTP requests, and the kernel counts all other attempts.
"""

import json
import os
import socket
import socketserver
import subprocess
import sys
import threading
from pathlib import Path

from checks.programs import ROOT, missing, program, run


def run_sealed(command, home, environment=()):
    """Runs with `home` as HOME and working directory. Returns the requests, the other attempts and the output."""
    unshare = [program("unshare"), "--map-root-user", "--net"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        missing("this machine allows no network namespace")
    kept = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    kept.pop("RAY_ADDRESS", None)
    kept |= {"HOME": str(home), "PYTHONPATH": str(ROOT)} | dict(environment)
    inside = [sys.executable, "-m", "checks.sealed", program("ip"), *command]
    return json.loads(run(*unshare, *inside, cwd=home, env=kept, timeout=550))


def _counter(group, name):
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines() if line.startswith(group))
    return int(values[names.index(name)])


def _other_attempts():
    """Connections and datagrams with no route, and datagrams to a closed port, as those to a local resolver are."""
    count = _counter("Ip:", "OutNoRoutes") + _counter("Udp:", "NoPorts")
    ipv6 = Path("/proc/net/snmp6")
    if ipv6.exists():
        count += int(dict(line.split() for line in ipv6.read_text().splitlines())["Ip6OutNoRoutes"])
    return count


def _observe(ip, *command):
    addresses = json.loads(run(ip, "-json", "address"))
    assert all("UP" not in interface["flags"] for interface in addresses), "this is no fresh namespace"
    run(ip, "link", "set", "lo", "up")
    requests = []

    class Recorder(socketserver.StreamRequestHandler):
        def handle(self):
            requests.append(self.rfile.readline().decode().strip())

    with socketserver.TCPServer(("127.0.0.1", 0), Recorder) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{proxy.server_address[1]}"
        proxies = {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1,localhost"}
        output = run(*command, env=os.environ | proxies, timeout=500)
    attempts = _other_attempts()
    with socket.socket(type=socket.SOCK_DGRAM) as stray:
        stray.sendto(b"", ("127.0.0.1", 9))  # nothing listens in this namespace
    assert _other_attempts() > attempts, "this kernel keeps no count"
    print(json.dumps({"requests": requests, "other_attempts": attempts, "output": output}))


if __name__ == "__main__":
    _observe(*sys.argv[1:])
