"""What a call belongs to: its conversation, its round and its run, and the limits of those.

`../call.py` takes a call through these parts. They know no client and no telemetry, and never sleep. Clients give them
the records in `inputs.py`, and they tell the observer what happened with those in `reports.py`.
"""
