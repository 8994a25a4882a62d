"""Robust CLIP's measurements: `python -m benchmarks.robustness DATA_ROOT STUDY...`."""
