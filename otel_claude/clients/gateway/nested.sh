# Claude Code runs this before each command of its Bash tool, so that a Claude Code started there keeps our address.
if [ -f "${_OTEL_CLAUDE_ENV_FILE-}" ]; then . "$_OTEL_CLAUDE_ENV_FILE"; fi
export CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST=1
