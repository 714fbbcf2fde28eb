"""Sets the ledger beside Anthropic's own figures, and explains the difference."""
