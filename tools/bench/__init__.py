"""The three benchmarks of benchmark.py, `speed`, `quality` and `counts`, and their contenders."""
