"""Data-parallel training that outlasts any of its processes.

trainer.py has the loop and the recovery, state.py what a joiner is sent, shares.py
the split of a batch, and averager.py, buckets.py and transport.py the gradients.
"""
