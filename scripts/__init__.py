"""Checks and benchmarks. Run them as modules: python -m scripts.NAME."""
