# Each alert has a section in docs/runbook.md. Names with colons come from recording.yml.
groups:
  - name: otel-claude-guard
    rules:
      - alert: ClaudeBudgetNearlySpent
        expr: account:otel_claude_budget_spent:max / (account:otel_claude_budget_limit:max > 0) >= 0.8
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.job }}: budget {{ $labels.budget }}{{ with $labels.key }} for {{ . }}{{ end }}
            has spent {{ $value | humanizePercentage }} of its {{ $labels.unit }}.
          runbook: docs/runbook.md#claudebudgetnearlyspent

      # A budget refuses a call that does not fit, so it seldom reaches 100%. The refusal is the sign.
      # A budget with keys has the next alert, since one tenant's running out should wake nobody.
      - alert: ClaudeBudgetExhausted
        expr: |
          (
            max by (job, budget) (account:otel_claude_budget_spent:max / (account:otel_claude_budget_limit:max > 0)) >= 1
            or
            time() - max by (job, budget) (max_over_time(otel_claude_stop_last_time_seconds{reason="budget"}[10m])) < 600
          )
          unless on (job, budget) max_over_time(otel_claude_budget_spent{key!=""}[15m])
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job }}: budget {{ $labels.budget }} is refusing calls."
          runbook: docs/runbook.md#claudebudgetexhausted

      # The key's count of refusals has changed in the last 10 minutes.
      - alert: ClaudeKeyOutOfBudget
        expr: |
          (
            max by (job, budget, key) (otel_claude_budget_refused) > 0
            unless
            max by (job, budget, key) (otel_claude_budget_refused)
              == max by (job, budget, key) (otel_claude_budget_refused offset 10m)
          )
          and on (job, budget) otel_claude_budget_spent{key!=""}
          and on (job, budget) time() - max_over_time(otel_claude_stop_last_time_seconds{reason="budget"}[10m]) < 600
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.job }}: budget {{ $labels.budget }} is refusing
            {{ with $labels.key }}the calls of {{ . }}{{ else }}calls that have no key{{ end }}.
          runbook: docs/runbook.md#claudekeyoutofbudget

      # The last hour's pace says little about the next weeks, so a reset that is far off takes the last day's.
      - alert: ClaudeBudgetRunningOut
        expr: |
          (
            (
              account:otel_claude_budget_spent:max
              + rate(account:otel_claude_budget_spent:max[1h]) * (account:otel_claude_budget_seconds_left:max <= 86400)
              or
              account:otel_claude_budget_spent:max
              + rate(account:otel_claude_budget_spent:max[1d]) * (account:otel_claude_budget_seconds_left:max > 86400)
            ) / account:otel_claude_budget_limit:max > 1
          )
          and account:otel_claude_budget_spent:max / account:otel_claude_budget_limit:max >= 0.25 < 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.job }}: budget {{ $labels.budget }}{{ with $labels.key }} for {{ . }}{{ end }}
            will run out of {{ $labels.unit }} before it resets, at this pace.
          runbook: docs/runbook.md#claudebudgetrunningout

      # The time of the last stop shows a first one, and one after a restart. An increase of the counter would not.
      - alert: ClaudeRunStopped
        expr: |
          time() - max by (job, gen_ai_agent_name, reason) (
            max_over_time(otel_claude_stop_last_time_seconds{reason!="budget", action!="warn"}[10m])
          ) < 600
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }}: a run of {{ $labels.gen_ai_agent_name }} was stopped: {{ $labels.reason }}."
          runbook: docs/runbook.md#clauderunstopped

      - alert: ClaudeContextNearlyFull
        expr: |
          max by (job, gen_ai_agent_name, gen_ai_request_model) (
            max_over_time(otel_claude_context_used_ratio[5m])
          ) > 0.8
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.job }}: a prompt of {{ $labels.gen_ai_agent_name }} used {{ $value | humanizePercentage }}
            of the window of {{ $labels.gen_ai_request_model }}.
          runbook: docs/runbook.md#claudecontextnearlyfull

      - alert: ClaudeBudgetStoreDown
        expr: min by (job) (otel_claude_store_up) == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job }}: the budget store cannot be reached."
          runbook: docs/runbook.md#claudebudgetstoredown

  - name: otel-claude-cost
    rules:
      # The baseline is a busy quarter of an hour of the past week. With no history, the floor alone decides.
      - alert: ClaudeSpendSpike
        expr: |
          job:otel_claude_cost_usd:increase15m > 5
          unless
          job:otel_claude_cost_usd:increase15m
            <= 3 * quantile_over_time(0.95, job:otel_claude_cost_usd:increase15m[7d] offset 1h)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.job }}: ${{ $value | printf "%.2f" }} spent in 15 minutes, far above the usual.'
          runbook: docs/runbook.md#claudespendspike

      - alert: ClaudeCacheMisses
        expr: |
          (agent:otel_claude_cost_cache_miss_usd:increase30m > 0.5) / agent:otel_claude_cost_usd:increase30m > 0.1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.job }}: cache misses are {{ $value | humanizePercentage }} of what
            {{ $labels.gen_ai_agent_name }} spends.
          runbook: docs/runbook.md#claudecachemisses

      - alert: ClaudeUnknownModel
        expr: |
          max by (job, gen_ai_response_model) (max_over_time(otel_claude_cost_usd_total{basis="assumed"}[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }}: {{ $labels.gen_ai_response_model }} has no known price, so its cost is assumed."
          runbook: docs/runbook.md#claudeunknownmodel

  - name: otel-claude-tools
    rules:
      - alert: ClaudeToolFailing
        expr: |
          (sum by (job, gen_ai_tool_name) (tool:otel_claude_tool_calls:increase10m{outcome="error"}) >= 5)
          / sum by (job, gen_ai_tool_name) (tool:otel_claude_tool_calls:increase10m{outcome!="unanswered"})
          > 0.05
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }}: {{ $value | humanizePercentage }} of calls to {{ $labels.gen_ai_tool_name }} fail."
          runbook: docs/runbook.md#claudetoolfailing

      - alert: ClaudeToolSlow
        expr: |
          tool:gen_ai_execute_tool_duration_seconds:p99_15m > 30
          and tool:gen_ai_execute_tool_duration_seconds_count:increase15m >= 10
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.job }}: the P99 of {{ $labels.gen_ai_tool_name }} is {{ $value | printf "%.0f" }} s.'
          runbook: docs/runbook.md#claudetoolslow

      - alert: ClaudeToolHung
        expr: max by (job, gen_ai_agent_name, gen_ai_tool_name) (otel_claude_tools_oldest_seconds{state="running"}) > 300
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.job }}: {{ $labels.gen_ai_agent_name }} has been in a call to {{ $labels.gen_ai_tool_name }}
            for {{ $value | humanizeDuration }}.
          runbook: docs/runbook.md#claudetoolhung

      # Some agents always take a hundred turns, so each is held to its own past week.
      - alert: ClaudeChainsLong
        expr: |
          agent:gen_ai_invoke_agent_inference_calls:p90_30m > 15
          and agent:gen_ai_invoke_agent_inference_calls_count:increase30m >= 5
          unless
          agent:gen_ai_invoke_agent_inference_calls:p90_30m
            <= 2 * quantile_over_time(0.5, agent:gen_ai_invoke_agent_inference_calls:p90_30m[7d] offset 1h)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.job }}: the longest tenth of the runs of {{ $labels.gen_ai_agent_name }}
            take about {{ $value | printf "%.0f" }} turns or more.
          runbook: docs/runbook.md#claudechainslong

  - name: otel-claude-api
    rules:
      # A long reply can flow for most of an hour, so silence is the sign.
      - alert: ClaudeCallHung
        expr: |
          max by (job, gen_ai_agent_name, gen_ai_request_model) (
            otel_claude_calls_longest_silence_seconds{state="sent"} > 300
            or otel_claude_calls_oldest_seconds{state="sent"} > 3600
          )
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.job }}: {{ $labels.gen_ai_agent_name }} has been waiting for {{ $labels.gen_ai_request_model }}
            for {{ $value | humanizeDuration }}.
          runbook: docs/runbook.md#claudecallhung

      - alert: ClaudeApiErrors
        expr: |
          (
            sum by (job, gen_ai_request_model) (
              model:otel_claude_attempts:increase10m{error_type!="", error_type!="rate_limit_error"}
            ) >= 5
          )
          / sum by (job, gen_ai_request_model) (model:otel_claude_attempts:increase10m)
          > 0.05
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.job }}: {{ $value | humanizePercentage }} of requests to {{ $labels.gen_ai_request_model }} fail.
          runbook: docs/runbook.md#claudeapierrors

      # One response's figure stands for a minute, so it takes more than one burst.
      - alert: ClaudeRateLimitNearlyUsed
        expr: |
          min by (job, gen_ai_request_model, kind) (otel_claude_rate_limit_remaining / otel_claude_rate_limit_limit) < 0.1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.job }}: {{ $value | humanizePercentage }} is left of the limit on {{ $labels.kind }}
            for {{ $labels.gen_ai_request_model }}.
          runbook: docs/runbook.md#clauderatelimitnearlyused

      - alert: ClaudeRateLimited
        expr: |
          (
            sum by (job, gen_ai_request_model) (model:otel_claude_attempts:increase10m{error_type="rate_limit_error"})
            >= 5
          )
          / sum by (job, gen_ai_request_model) (model:otel_claude_attempts:increase10m)
          > 0.05
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.job }}: {{ $value | humanizePercentage }} of requests to {{ $labels.gen_ai_request_model }}
            are rate limited.
          runbook: docs/runbook.md#clauderatelimited
