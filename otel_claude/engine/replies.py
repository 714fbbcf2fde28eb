"""Moved to `conversations.py`."""

from .conversations import follow as follow
from .rounds import ask as ask
