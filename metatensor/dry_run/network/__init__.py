"""A dry run's network. The guard leaves the script's process none, so its only way out is `relay.py`, which only reads.

`sockets.py` leads Python's connections to the relay, and `services.py` keeps trackers and uploads working without it.
"""
