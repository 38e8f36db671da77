"""Benchmarks beside other tools. Run `python -m bench --help`."""
