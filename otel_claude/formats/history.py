"""Moved to `prompt.py`."""

from .prompt import Tail as Tail
from .prompt import read_tail as read_tail
