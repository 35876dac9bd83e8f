# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a scrape keeps failing
    interval: 1m
    input_series:
      - {series: 'up{job="buzz-gateway"}', values: 1x5 0x20}
    alert_rule_test:
      - {eval_time: 8m, alertname: BuzzGatewayDown, exp_alerts: []}
      - eval_time: 15m
        alertname: BuzzGatewayDown
        exp_alerts:
          - exp_labels: {severity: critical, job: buzz-gateway}
            exp_annotations:
              summary: "A gateway cannot be scraped, or there is none."
              runbook: docs/reference/runbook.md#buzzgatewaydown

  - name: there is no target
    interval: 1m
    input_series: []
    alert_rule_test:
      - eval_time: 10m
        alertname: BuzzGatewayDown
        exp_alerts:
          - exp_labels: {severity: critical, job: buzz-gateway}
            exp_annotations:
              summary: "A gateway cannot be scraped, or there is none."
              runbook: docs/reference/runbook.md#buzzgatewaydown

  - name: a restart is quiet
    interval: 1m
    input_series:
      - {series: 'up{job="buzz-gateway"}', values: 1x5 0 0 1x20}
    alert_rule_test:
      - {eval_time: 7m, alertname: BuzzGatewayDown, exp_alerts: []}
      - {eval_time: 15m, alertname: BuzzGatewayDown, exp_alerts: []}

  - name: the store goes and comes back
    interval: 1m
    input_series:
      - {series: 'buzz_gateway_store_up', values: 1x5 0x10 1x10}
    alert_rule_test:
      - {eval_time: 6m, alertname: BuzzGatewayStoreDown, exp_alerts: []}
      - eval_time: 10m
        alertname: BuzzGatewayStoreDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "The store takes no writes, so nothing is answered."
              runbook: docs/reference/runbook.md#buzzgatewaystoredown
      - {eval_time: 20m, alertname: BuzzGatewayStoreDown, exp_alerts: []}

  - name: a reconnect is quiet and an outage is not
    interval: 1m
    input_series:
      - {series: 'buzz_gateway_relay_connected{agent="a"}', values: 1 0 0 1x10 0x20}
    alert_rule_test:
      - {eval_time: 2m, alertname: BuzzGatewayRelayUnreachable, exp_alerts: []}
      - eval_time: 25m
        alertname: BuzzGatewayRelayUnreachable
        exp_alerts:
          - exp_labels: {severity: critical, agent: a}
            exp_annotations:
              summary: "a is not logged in on the relay."
              runbook: docs/reference/runbook.md#buzzgatewayrelayunreachable

  - name: the worker does not start
    interval: 1m
    input_series:
      - {series: 'buzz_gateway_agent_ready{agent="a"}', values: 0x30}
      - {series: 'buzz_gateway_relay_connected{agent="a"}', values: 1x30}
      - {series: 'buzz_gateway_store_up', values: 1x30}
    alert_rule_test:
      - {eval_time: 5m, alertname: BuzzGatewayAgentNotReady, exp_alerts: []}
      - eval_time: 15m
        alertname: BuzzGatewayAgentNotReady
        exp_alerts:
          - exp_labels: {severity: critical, agent: a}
            exp_annotations:
              summary: "a would not run a new message."
              runbook: docs/reference/runbook.md#buzzgatewayagentnotready

  - name: a lost relay is not told twice
    interval: 1m
    input_series:
      - {series: 'buzz_gateway_agent_ready{agent="a"}', values: 0x30}
      - {series: 'buzz_gateway_relay_connected{agent="a"}', values: 0x30}
    alert_rule_test:
      - {eval_time: 15m, alertname: BuzzGatewayAgentNotReady, exp_alerts: []}

  - name: a lost store is not told twice
    interval: 1m
    input_series:
      - {series: 'buzz_gateway_agent_ready{agent="a"}', values: 0x30}
      - {series: 'buzz_gateway_relay_connected{agent="a"}', values: 1x30}
      - {series: 'buzz_gateway_store_up', values: 0x30}
    alert_rule_test:
      - {eval_time: 15m, alertname: BuzzGatewayAgentNotReady, exp_alerts: []}

  - name: a file is broken and then mended
    interval: 1m
    input_series:
      - {series: 'buzz_gateway_agent_broken{agent="a"}', values: 1x10 0x10}
    alert_rule_test:
      - eval_time: 8m
        alertname: BuzzGatewayAgentBroken
        exp_alerts:
          - exp_labels: {severity: warning, agent: a}
            exp_annotations:
              summary: "a has unusable settings, or keeps failing."
              runbook: docs/reference/runbook.md#buzzgatewayagentbroken
      - {eval_time: 15m, alertname: BuzzGatewayAgentBroken, exp_alerts: []}

  - name: a message waits and nothing runs
    interval: 1m
    input_series:
      - {series: 'buzz_gateway_oldest_queued_timestamp_seconds{agent="a"}', values: 60x400}
      - {series: 'buzz_gateway_agent_waiting{agent="a", reason="paused"}', values: 0x400}
      - {series: 'buzz_gateway_inbox_events{agent="a", state="running"}', values: 0x400}
    alert_rule_test:
      - {eval_time: 30m, alertname: BuzzGatewayStalled, exp_alerts: []}
      - eval_time: 40m
        alertname: BuzzGatewayStalled
        exp_alerts:
          - exp_labels: {severity: critical, agent: a}
            exp_annotations:
              summary: "a runs no turn, though a message has waited over 30 minutes."
              runbook: docs/reference/runbook.md#buzzgatewaystalled

  - name: an empty inbox is quiet
    interval: 1m
    input_series:
      - {series: 'buzz_gateway_oldest_queued_timestamp_seconds{agent="a"}', values: 0x60}
    alert_rule_test:
      - {eval_time: 50m, alertname: BuzzGatewayStalled, exp_alerts: []}

  - name: a long turn is quiet
    interval: 1m
    input_series:
      - {series: 'buzz_gateway_oldest_queued_timestamp_seconds{agent="a"}', values: 60x400}
      - {series: 'buzz_gateway_inbox_events{agent="a", state="running"}', values: 1x60}
    alert_rule_test:
      - {eval_time: 50m, alertname: BuzzGatewayStalled, exp_alerts: []}

  - name: a wait for paused is quiet
    interval: 1m
    input_series:
      - {series: 'buzz_gateway_oldest_queued_timestamp_seconds{agent="a"}', values: 60x400}
      - {series: 'buzz_gateway_agent_waiting{agent="a", reason="paused"}', values: 1x400}
    alert_rule_test:
      - {eval_time: 5h, alertname: BuzzGatewayStalled, exp_alerts: []}

  - name: a wait for budget is quiet
    interval: 1m
    input_series:
      - {series: 'buzz_gateway_oldest_queued_timestamp_seconds{agent="a"}', values: 60x400}
      - {series: 'buzz_gateway_agent_waiting{agent="a", reason="budget"}', values: 1x400}
    alert_rule_test:
      - {eval_time: 5h, alertname: BuzzGatewayStalled, exp_alerts: []}

  - name: a wait for usage_limit is quiet
    interval: 1m
    input_series:
      - {series: 'buzz_gateway_oldest_queued_timestamp_seconds{agent="a"}', values: 60x400}
      - {series: 'buzz_gateway_agent_waiting{agent="a", reason="usage_limit"}', values: 1x400}
    alert_rule_test:
      - {eval_time: 5h, alertname: BuzzGatewayStalled, exp_alerts: []}

  - name: turns run but do not catch up
    interval: 1m
    input_series:
      - {series: 'buzz_gateway_oldest_queued_timestamp_seconds{agent="a"}', values: 60x400}
      - {series: 'buzz_gateway_inbox_events{agent="a", state="running"}', values: 1x400}
    alert_rule_test:
      - {eval_time: 150m, alertname: BuzzGatewayFallingBehind, exp_alerts: []}
      - eval_time: 4h
        alertname: BuzzGatewayFallingBehind
        exp_alerts:
          - exp_labels: {severity: warning, agent: a}
            exp_annotations:
              summary: "A message has waited over 3 hours for a."
              runbook: docs/reference/runbook.md#buzzgatewayfallingbehind

  - name: a pause is quiet
    interval: 1m
    input_series:
      - {series: 'buzz_gateway_oldest_queued_timestamp_seconds{agent="a"}', values: 60x400}
      - {series: 'buzz_gateway_agent_waiting{agent="a", reason="paused"}', values: 1x400}
    alert_rule_test:
      - {eval_time: 4h, alertname: BuzzGatewayFallingBehind, exp_alerts: []}

  - name: the limit outlasts a probe
    interval: 1m
    input_series:
      - {series: 'buzz_gateway_agent_waiting{agent="a", reason="usage_limit"}', values: 1x100 0 1x300}
      - {series: 'buzz_gateway_inbox_events{agent="a", state="queued"}', values: 1x100 0 1x300}
    alert_rule_test:
      - {eval_time: 5h, alertname: BuzzGatewayUsageLimited, exp_alerts: []}
      - eval_time: 390m
        alertname: BuzzGatewayUsageLimited
        exp_alerts:
          - exp_labels: {severity: warning, agent: a, reason: usage_limit}
            exp_annotations:
              summary: "a has been at its provider's limit for 6 hours, with messages waiting."
              runbook: docs/reference/runbook.md#buzzgatewayusagelimited

  - name: nobody is waiting
    interval: 1m
    input_series:
      - {series: 'buzz_gateway_agent_waiting{agent="a", reason="usage_limit"}', values: 1x400}
      - {series: 'buzz_gateway_inbox_events{agent="a", state="queued"}', values: 0x400}
    alert_rule_test:
      - {eval_time: 390m, alertname: BuzzGatewayUsageLimited, exp_alerts: []}

  - name: a post is stuck and then sent
    interval: 1m
    input_series:
      - {series: 'buzz_gateway_oldest_unsent_timestamp_seconds{agent="a"}', values: 60x20 0x20}
      - {series: 'buzz_gateway_relay_connected{agent="a"}', values: 1x50}
    alert_rule_test:
      - {eval_time: 10m, alertname: BuzzGatewayAnswersUnsent, exp_alerts: []}
      - eval_time: 18m
        alertname: BuzzGatewayAnswersUnsent
        exp_alerts:
          - exp_labels: {severity: critical, agent: a}
            exp_annotations:
              summary: "The relay is not taking the posts of a."
              runbook: docs/reference/runbook.md#buzzgatewayanswersunsent
      - {eval_time: 35m, alertname: BuzzGatewayAnswersUnsent, exp_alerts: []}

  - name: the first auth error pages
    interval: 1m
    input_series:
      - {series: 'buzz_gateway_dead_letters_total{agent="a", reason="auth"}', values: 0x10 1x60}
    alert_rule_test:
      - {eval_time: 9m, alertname: BuzzGatewayAgentRejected, exp_alerts: []}
      - eval_time: 12m
        alertname: BuzzGatewayAgentRejected
        exp_alerts:
          - exp_labels: {severity: critical, agent: a, reason: auth}
            exp_annotations:
              summary: "The provider rejects a: auth."
              runbook: docs/reference/runbook.md#buzzgatewayagentrejected
      - {eval_time: 50m, alertname: BuzzGatewayAgentRejected, exp_alerts: []}

  - name: a dead login pages with no message waiting
    interval: 1m
    input_series:
      - {series: 'buzz_gateway_agent_failing{agent="a", reason="auth"}', values: 1x60 0x5}
    alert_rule_test:
      - eval_time: 50m
        alertname: BuzzGatewayAgentRejected
        exp_alerts:
          - exp_labels: {severity: critical, agent: a, reason: auth}
            exp_annotations:
              summary: "The provider rejects a: auth."
              runbook: docs/reference/runbook.md#buzzgatewayagentrejected
      - {eval_time: 63m, alertname: BuzzGatewayAgentRejected, exp_alerts: []}

  - name: another reason does not page
    interval: 1m
    input_series:
      - {series: 'buzz_gateway_dead_letters_total{agent="a", reason="timeout"}', values: 0x10 1x60}
    alert_rule_test:
      - {eval_time: 12m, alertname: BuzzGatewayAgentRejected, exp_alerts: []}

  - name: the first dead letter shows
    interval: 1m
    input_series:
      - {series: 'buzz_gateway_dead_letters_total{agent="a", reason="exhausted"}', values: 0x10 1x60}
    alert_rule_test:
      - {eval_time: 9m, alertname: BuzzGatewayDeadLetters, exp_alerts: []}
      - eval_time: 12m
        alertname: BuzzGatewayDeadLetters
        exp_alerts:
          - exp_labels: {severity: warning, agent: a, reason: exhausted}
            exp_annotations:
              summary: "a has given up on messages: exhausted."
              runbook: docs/reference/runbook.md#buzzgatewaydeadletters

  - name: finished messages do not count
    interval: 1m
    input_series:
      - {series: 'buzz_gateway_inbox_events{agent="a", state="queued"}', values: 80000x5 99000x5}
      - {series: 'buzz_gateway_inbox_events{agent="a", state="held"}', values: 1000x11}
      - {series: 'buzz_gateway_inbox_events{agent="a", state="done"}', values: 500000x11}
    alert_rule_test:
      - {eval_time: 3m, alertname: BuzzGatewayInboxFull, exp_alerts: []}
      - eval_time: 8m
        alertname: BuzzGatewayInboxFull
        exp_alerts:
          - exp_labels: {severity: critical, agent: a}
            exp_annotations:
              summary: "a is near or at 100,000 unfinished messages, past which it refuses more."
              runbook: docs/reference/runbook.md#buzzgatewayinboxfull

  - name: dead letters reach their limit
    interval: 1m
    input_series:
      - {series: 'buzz_gateway_inbox_events{agent="a", state="dead"}', values: 50000x5 100000x5}
      - {series: 'buzz_gateway_inbox_events{agent="a", state="done"}', values: 500000x11}
    alert_rule_test:
      - {eval_time: 3m, alertname: BuzzGatewayDeadLettersFull, exp_alerts: []}
      - eval_time: 8m
        alertname: BuzzGatewayDeadLettersFull
        exp_alerts:
          - exp_labels: {severity: warning, agent: a}
            exp_annotations:
              summary: "a is near or at 100,000 dead letters, past which old ones are deleted."
              runbook: docs/reference/runbook.md#buzzgatewaydeadlettersfull

  - name: an agent joins too many channels
    interval: 1m
    input_series:
      - {series: 'buzz_gateway_excess_channels{agent="a"}', values: 0x5 3x10}
    alert_rule_test:
      - {eval_time: 8m, alertname: BuzzGatewayTooManyChannels, exp_alerts: []}
      - eval_time: 13m
        alertname: BuzzGatewayTooManyChannels
        exp_alerts:
          - exp_labels: {severity: warning, agent: a}
            exp_annotations:
              summary: "a is in 3 channels more than the limit of 1,000."
              runbook: docs/reference/runbook.md#buzzgatewaytoomanychannels

  - name: one channel cannot be read, while an agent that is down has its own alert
    interval: 1m
    input_series:
      - {series: 'buzz_gateway_unreadable_channels{agent="a"}', values: 1x20}
      - {series: 'buzz_gateway_agent_ready{agent="a"}', values: 1x20}
      - {series: 'buzz_gateway_unreadable_channels{agent="b"}', values: 9x20}
      - {series: 'buzz_gateway_agent_ready{agent="b"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: BuzzGatewayChannelsUnreadable, exp_alerts: []}
      - eval_time: 18m
        alertname: BuzzGatewayChannelsUnreadable
        exp_alerts:
          - exp_labels: {severity: warning, agent: a}
            exp_annotations:
              summary: "The relay fails to give a the history of some channels."
              runbook: docs/reference/runbook.md#buzzgatewaychannelsunreadable

  - name: a post keeps failing, while a relay that is away has its own alert
    interval: 1m
    input_series:
      - {series: 'buzz_gateway_stuck_posts{agent="a"}', values: 0x2 8x10}
      - {series: 'buzz_gateway_relay_connected{agent="a"}', values: 1x13}
      - {series: 'buzz_gateway_stuck_posts{agent="b"}', values: 1x13}
      - {series: 'buzz_gateway_relay_connected{agent="b"}', values: 0x13}
    alert_rule_test:
      - {eval_time: 4m, alertname: BuzzGatewayOutboxStuck, exp_alerts: []}
      - eval_time: 8m
        alertname: BuzzGatewayOutboxStuck
        exp_alerts:
          - exp_labels: {severity: warning, agent: a}
            exp_annotations:
              summary: "Posts of a keep failing, and their threads wait."
              runbook: docs/reference/runbook.md#buzzgatewayoutboxstuck

  - name: another gateway has the same key
    interval: 1m
    input_series:
      - {series: 'buzz_gateway_other_gateway_posts_total{agent="a"}', values: 0x5 1x80}
    alert_rule_test:
      - {eval_time: 4m, alertname: BuzzGatewayKeyUsedTwice, exp_alerts: []}
      - eval_time: 8m
        alertname: BuzzGatewayKeyUsedTwice
        exp_alerts:
          - exp_labels: {severity: warning, agent: a}
            exp_annotations:
              summary: "Another gateway posts with the key of a, so messages are answered twice."
              runbook: docs/reference/runbook.md#buzzgatewaykeyusedtwice
      - {eval_time: 75m, alertname: BuzzGatewayKeyUsedTwice, exp_alerts: []}
