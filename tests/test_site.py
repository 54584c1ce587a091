"""The cluster that the end-to-end tests share."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout

import ray

from tests.serving import until


def test_the_clusters_logs_reach_the_report_but_not_what_a_command_printed(site, capfd):
    @ray.remote(num_cpus=0)
    def talk():
        print("said on stdout", flush=True)
        print("said on stderr", file=sys.stderr, flush=True)

    printed, reported = io.StringIO(), io.StringIO()

    def have_arrived():
        reported.write("".join(capfd.readouterr()))
        return (printed.getvalue() + reported.getvalue()).count("said on") == 2

    with redirect_stdout(printed), redirect_stderr(printed):  # as capsys does
        ray.get(talk.remote())
        until(have_arrived)
    assert "said on" not in printed.getvalue()
