"""The checked path: a delegate such as NCCL moves the tensors, and muster checks.

path.py takes each call, which descriptions.py translates for the roll call. work.py
launches it on one of delegates.py, and hands its result over. guard.py follows it to
its end, and answers a break of the group.
"""
