# Each alert has an entry in docs/reference/runbook.md. Only `critical` should page.
groups:
  - name: buzz-gateway
    rules:
      - alert: BuzzGatewayDown
        expr: up{job="buzz-gateway"} == 0 or absent(up{job="buzz-gateway"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A gateway cannot be scraped, or there is none.
          runbook: docs/reference/runbook.md#buzzgatewaydown

      - alert: BuzzGatewayStoreDown
        expr: buzz_gateway_store_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The store takes no writes, so nothing is answered.
          runbook: docs/reference/runbook.md#buzzgatewaystoredown

      - alert: BuzzGatewayRelayUnreachable
        expr: buzz_gateway_relay_connected == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.agent }} is not logged in on the relay."
          runbook: docs/reference/runbook.md#buzzgatewayrelayunreachable

      # A lost relay or store has its own alert.
      - alert: BuzzGatewayAgentNotReady
        expr: |
          (buzz_gateway_agent_ready == 0 and buzz_gateway_relay_connected == 1)
          unless on (job, instance) buzz_gateway_store_up == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.agent }} would not run a new message."
          runbook: docs/reference/runbook.md#buzzgatewayagentnotready

      - alert: BuzzGatewayAgentBroken
        expr: buzz_gateway_agent_broken == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.agent }} has unusable settings, or keeps failing."
          runbook: docs/reference/runbook.md#buzzgatewayagentbroken

      # A pause, a budget or a usage limit is a wait on purpose, and so is waiting behind a running turn.
      - alert: BuzzGatewayStalled
        expr: |
          time() - (buzz_gateway_oldest_queued_timestamp_seconds > 0) > 30 * 60
          unless ignoring (reason) buzz_gateway_agent_waiting == 1
          unless ignoring (state) buzz_gateway_inbox_events{state="running"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.agent }} runs no turn, though a message has waited over 30 minutes."
          runbook: docs/reference/runbook.md#buzzgatewaystalled

      # Longer than the default turn cap, so that one long turn does not set it off.
      - alert: BuzzGatewayFallingBehind
        expr: |
          time() - (buzz_gateway_oldest_queued_timestamp_seconds > 0) > 3 * 3600
          unless ignoring (reason) buzz_gateway_agent_waiting == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A message has waited over 3 hours for {{ $labels.agent }}."
          runbook: docs/reference/runbook.md#buzzgatewayfallingbehind

      # The limit is probed now and then, and the gauge drops for that moment.
      - alert: BuzzGatewayUsageLimited
        expr: |
          max_over_time(buzz_gateway_agent_waiting{reason="usage_limit"}[5m]) == 1
          and ignoring (reason, state) max_over_time(buzz_gateway_inbox_events{state="queued"}[5m]) > 0
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.agent }} has been at its provider's limit for 6 hours, with messages waiting."
          runbook: docs/reference/runbook.md#buzzgatewayusagelimited

      - alert: BuzzGatewayAnswersUnsent
        expr: time() - (buzz_gateway_oldest_unsent_timestamp_seconds > 0) > 10 * 60 and buzz_gateway_relay_connected == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The relay is not taking the posts of {{ $labels.agent }}."
          runbook: docs/reference/runbook.md#buzzgatewayanswersunsent

      - alert: BuzzGatewayKeyUsedTwice
        expr: increase(buzz_gateway_other_gateway_posts_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Another gateway posts with the key of {{ $labels.agent }}, so messages are answered twice."
          runbook: docs/reference/runbook.md#buzzgatewaykeyusedtwice

      - alert: BuzzGatewayOutboxStuck
        expr: buzz_gateway_stuck_posts > 0 and buzz_gateway_relay_connected == 1
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "Posts of {{ $labels.agent }} keep failing, and their threads wait."
          runbook: docs/reference/runbook.md#buzzgatewayoutboxstuck

      # These reasons will meet every later message as well.
      - alert: BuzzGatewayAgentRejected
        expr: buzz_gateway_agent_failing == 1 or increase(buzz_gateway_dead_letters_total{reason=~"auth|model|setup"}[30m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The provider rejects {{ $labels.agent }}: {{ $labels.reason }}."
          runbook: docs/reference/runbook.md#buzzgatewayagentrejected

      - alert: BuzzGatewayDeadLetters
        expr: increase(buzz_gateway_dead_letters_total{reason!~"auth|model|setup"}[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.agent }} has given up on messages: {{ $labels.reason }}."
          runbook: docs/reference/runbook.md#buzzgatewaydeadletters

      # This and the next fire from nine tenths of the limit on.
      - alert: BuzzGatewayInboxFull
        expr: sum without (state) (buzz_gateway_inbox_events{state=~"held|queued|running"}) >= 90000
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.agent }} is near or at 100,000 unfinished messages, past which it refuses more."
          runbook: docs/reference/runbook.md#buzzgatewayinboxfull

      - alert: BuzzGatewayDeadLettersFull
        expr: sum without (state) (buzz_gateway_inbox_events{state="dead"}) >= 90000
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.agent }} is near or at 100,000 dead letters, past which old ones are deleted."
          runbook: docs/reference/runbook.md#buzzgatewaydeadlettersfull

      - alert: BuzzGatewayTooManyChannels
        expr: buzz_gateway_excess_channels > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.agent }} is in {{ $value }} channels more than the limit of 1,000."
          runbook: docs/reference/runbook.md#buzzgatewaytoomanychannels

      - alert: BuzzGatewayChannelsUnreadable
        expr: buzz_gateway_unreadable_channels > 0 and buzz_gateway_agent_ready == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The relay fails to give {{ $labels.agent }} the history of some channels."
          runbook: docs/reference/runbook.md#buzzgatewaychannelsunreadable
