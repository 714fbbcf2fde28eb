"""Moved to `conversations.py`."""

from .conversations import take_over as take_over
