"""The measurements that experiments/bench.py takes."""
