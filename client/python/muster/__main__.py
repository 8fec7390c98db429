"""`python -m muster` is the `muster` command."""

from _muster_commands import muster

muster()
