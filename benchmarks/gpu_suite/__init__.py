"""Everything that a GPU should run, as one command: `python -m benchmarks.gpu_suite`. See docs/gpu.md."""
