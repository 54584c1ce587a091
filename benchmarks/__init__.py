"""Run each as `python -m benchmarks.NAME`, on a machine that does nothing else. See docs/performance.md."""

from lapstrake import own_cluster

own_cluster.prepare()  # before any module here imports Ray
