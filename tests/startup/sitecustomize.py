"""The tests' processes spend most of their time on imports, and a third of that goes on collecting garbage."""

import gc

gc.set_threshold(100_000, 20, 100)
