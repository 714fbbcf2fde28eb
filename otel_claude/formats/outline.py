"""Moved to `prompt.py`."""

from .prompt import ASSISTANT as ASSISTANT
from .prompt import FIVE_MINUTES as FIVE_MINUTES
from .prompt import NO_CACHE as NO_CACHE
from .prompt import ONE_HOUR as ONE_HOUR
from .prompt import OTHER as OTHER
from .prompt import SYSTEM as SYSTEM
from .prompt import TOOL_DEFINITIONS as TOOL_DEFINITIONS
from .prompt import TOOL_PREFIX as TOOL_PREFIX
from .prompt import USER as USER
from .prompt import Block as Block
from .prompt import Breakpoint as Breakpoint
from .prompt import cautious_tokens as cautious_tokens
from .prompt import size_of as size_of
