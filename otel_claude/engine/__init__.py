"""The life of a call. It knows no client and no telemetry, and never sleeps, so sync and async share it.

Start with `attempt.py`, which tells the story from top to bottom. Clients give the engine the records in `inputs.py`,
and it tells the observer what happened with those in `reports.py`.
"""
