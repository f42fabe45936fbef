# Prometheus alert rules. Scrape /metrics on every server and controller, in jobs whose names begin with "spar".
# With several workspaces, add the label that tells them apart to each max() and sum().
groups:
  - name: spar
    rules:
      - alert: SparHalted
        expr: max(spar_halted) == 1
        labels: {severity: page}
        annotations:
          summary: A version raised an alarm and is still serving. See `spar status`.
      - alert: SparAlarm
        expr: max(increase(spar_alarms_total[15m])) > 0
        labels: {severity: page}
        annotations:
          summary: Live returns dropped, or broke a requirement. See `spar audit show`.
      - alert: SparUnderTheFloor
        expr: max(spar_standing_alerts) > 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: The deployed version misses its floor or a requirement, and no fallback does better.
      - alert: SparRangeBreached
        expr: max(spar_breaches) > 0
        labels: {severity: page}
        annotations:
          summary: An episode fell outside the declared range, so nothing can be promoted. See `spar status`.
      - alert: SparUnwatched
        expr: max(spar_controller_active) == 0 or absent(spar_controller_active)
        for: 2m
        labels: {severity: page}
        annotations:
          summary: No controller is active, so nothing watches live returns.
      - alert: SparDown
        expr: up{job=~"spar.*"} == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} does not answer."
      - alert: SparServerBehind
        expr: spar_following == 0 or spar_served_version != scalar(max(spar_deployed_version))
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} would not follow a rollback. Its /readyz says why."
      - alert: SparPolicyFaults
        expr: sum(increase(spar_policy_faults_total[5m])) > 0
        labels: {severity: page}
        annotations:
          summary: The policy gave no usable action for some observations.
      - alert: SparExperienceLost
        expr: increase(spar_records_lost_total[5m]) > 0
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} cannot log steps, so the monitor does not see them. Is its disk full?"
      - alert: SparJoinBehind
        expr: max(spar_join_lag_seconds) > 60
        for: 2m
        labels: {severity: page}
        annotations:
          summary: The table of episodes is behind the log, and so is the monitor. See `spar status`.
      - alert: SparNoEpisodes
        # Set this over server.reward_window plus the longest quiet spell that you expect.
        expr: min(spar_last_episode_age_seconds) > 3600
        labels: {severity: ticket}
        annotations:
          summary: No live episode has ended for an hour, so the monitor sees nothing.
      - alert: SparRewardsMissing
        expr: max(spar_rewards_missing_share) > 0.01
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: Rewards are missing, and the monitor leaves them out. Set task.default_reward if that means zero.
      - alert: SparRewardsTooLate
        expr: max(spar_rewards_too_late_share) > 0.01
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: Rewards come after their window. Lengthen server.reward_window.
      - alert: SparRewardsUnmatched
        expr: max(spar_rewards_unmatched_share) > 0.01
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: Rewards name episodes that spar does not know. See the table stray_rewards.
      - alert: SparEpisodesAbandoned
        expr: max(spar_episodes_abandoned_share) > 0.01
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: Clients go silent in the middle of episodes, or cut them short.
      - alert: SparEpisodesAmbiguous
        expr: max(spar_episodes_ambiguous_share) > 0.01
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: Rewards could belong to more than one episode. Are episode ids being used again?
      - alert: SparTrouble
        expr: max(spar_troubles) > 0
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: The controller has a background task that is failing. See `spar status`.
      - alert: SparApprovalWaiting
        expr: max(spar_awaiting_approval) > 0
        for: 4h
        labels: {severity: ticket}
        annotations:
          summary: A candidate has passed, and waits for approval.
