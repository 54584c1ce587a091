"""Run each as `python -m benchmarks.NAME`, on a machine that does nothing else. See docs/performance.md."""
