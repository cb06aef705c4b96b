# Prometheus alerting rules for replicas that are scraped under the job name `bayesctr`.
# The chart restricts every selector to its release. The runbooks are in docs/guides/monitoring.md.
groups:
  - name: bayesctr-serving
    rules:
      - alert: BayesctrDown
        expr: |
          max by (namespace, job) (max_over_time(bayesctr_model_ready{job="bayesctr"}[1d])) == 1
          unless max by (namespace, job) (bayesctr_workers{job="bayesctr"})
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No replica responds to scrapes, although one was serving.
          runbook: docs/guides/monitoring.md#bayesctrdown

      - alert: BayesctrReplicaUnreachable
        expr: up{job="bayesctr"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Prometheus cannot scrape {{ $labels.instance }}.
          runbook: docs/guides/monitoring.md#bayesctrreplicaunreachable

      # The second condition excludes a new installation, which has never had a model.
      - alert: BayesctrNoModel
        expr: |
          bayesctr_model_ready{job="bayesctr"} == 0
          and on (namespace, job) (
            bayesctr_model_live_version{job="bayesctr"} > 0
            or max_over_time(bayesctr_model_ready{job="bayesctr"}[1d]) == 1
          )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A worker of {{ $labels.instance }} has no model.
          runbook: docs/guides/monitoring.md#bayesctrnomodel

      - alert: BayesctrPredictErrors
        expr: |
          (sum by (namespace, job) (rate(bayesctr_predict_seconds_count{job="bayesctr", status=~"5.."}[5m])) > 0.1)
          / sum by (namespace, job) (rate(bayesctr_predict_seconds_count{job="bayesctr"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of /predict requests fail."
          runbook: docs/guides/monitoring.md#bayesctrpredicterrors

      - alert: BayesctrFeedbackErrors
        expr: |
          (sum by (namespace, job) (rate(bayesctr_feedback_seconds_count{job="bayesctr", status=~"5.."}[5m])) > 0.01)
          / sum by (namespace, job) (rate(bayesctr_feedback_seconds_count{job="bayesctr"}[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of /feedback requests are not stored."
          runbook: docs/guides/monitoring.md#bayesctrfeedbackerrors

      - alert: BayesctrBadRequests
        expr: |
          label_replace(
            (sum by (namespace, job) (rate(bayesctr_predict_seconds_count{job="bayesctr", status=~"4.."}[5m])) > 0.1)
            / sum by (namespace, job) (rate(bayesctr_predict_seconds_count{job="bayesctr"}[5m])) > 0.05,
            "route", "/predict", "", ""
          ) or label_replace(
            (sum by (namespace, job) (rate(bayesctr_feedback_seconds_count{job="bayesctr", status=~"4.."}[5m])) > 0.01)
            / sum by (namespace, job) (rate(bayesctr_feedback_seconds_count{job="bayesctr"}[5m])) > 0.05,
            "route", "/feedback", "", ""
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.route }} requests are rejected."
          runbook: docs/guides/monitoring.md#bayesctrbadrequests

      - alert: BayesctrPredictSlow
        expr: |
          histogram_quantile(0.99,
            sum by (namespace, job, le) (rate(bayesctr_predict_seconds_bucket{job="bayesctr", status="200"}[5m]))
          ) > 0.01
          and sum by (namespace, job) (rate(bayesctr_predict_seconds_count{job="bayesctr", status="200"}[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The 99th percentile of /predict is {{ $value | humanizeDuration }}.
          runbook: docs/guides/monitoring.md#bayesctrpredictslow

      - alert: BayesctrModelStale
        expr: bayesctr_model_stale{job="bayesctr"} == 1 and bayesctr_model_ready{job="bayesctr"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A worker of {{ $labels.instance }} cannot load the live version.
          runbook: docs/guides/monitoring.md#bayesctrmodelstale

  - name: bayesctr-learning
    rules:
      # The second condition requires feedback to retrain on.
      - alert: BayesctrModelOld
        expr: |
          min by (namespace, job) (bayesctr_model_age_seconds{job="bayesctr"}) > 8 * 86400
          and max by (namespace, job) (increase(bayesctr_feedback_accepted_total{job="bayesctr"}[1d] offset 1d)) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The live model was published {{ $value | humanizeDuration }} ago.
          runbook: docs/guides/monitoring.md#bayesctrmodelold

      - alert: BayesctrModelRefused
        expr: max by (namespace, job) (bayesctr_model_refused{job="bayesctr"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The validation gate rejected the newest model.
          runbook: docs/guides/monitoring.md#bayesctrmodelrefused

      - alert: BayesctrLearningStopped
        expr: |
          max by (namespace, job) (bayesctr_feedback_state{job="bayesctr", state=~"failing|no_redis"})
          or (
            max by (namespace, job) (bayesctr_feedback_state{job="bayesctr", state=~"no_learner|paused"})
            and max by (namespace, job) (increase(bayesctr_feedback_accepted_total{job="bayesctr"}[1h])) > 0
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Feedback is not being learned.
          runbook: docs/guides/monitoring.md#bayesctrlearningstopped

      - alert: BayesctrNoClicks
        expr: |
          max by (namespace, job) (bayesctr_feedback_state{job="bayesctr", state="no_clicks"})
          and max by (namespace, job) (increase(bayesctr_feedback_accepted_total{job="bayesctr"}[15m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Impressions are arriving, but clicks are not.
          runbook: docs/guides/monitoring.md#bayesctrnoclicks

      - alert: BayesctrFeedbackLag
        expr: max by (namespace, job) (bayesctr_feedback_lag_seconds{job="bayesctr"}) > 300
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The oldest unread event arrived {{ $value | humanizeDuration }} ago.
          runbook: docs/guides/monitoring.md#bayesctrfeedbacklag

      - alert: BayesctrStreamFilling
        expr: max by (namespace, job) (bayesctr_feedback_stream_used{job="bayesctr"}) > 0.8
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The feedback stream is {{ $value | humanizePercentage }} full.
          runbook: docs/guides/monitoring.md#bayesctrstreamfilling

  # Each of these rules requires enough recent clicks or sampled requests to exclude random variation.
  - name: bayesctr-quality
    rules:
      - alert: BayesctrMiscalibrated
        expr: |
          (
            max by (namespace, job) (bayesctr_feedback_calibration{job="bayesctr"}) > 1.25
            or max by (namespace, job) (bayesctr_feedback_calibration{job="bayesctr"}) < 0.8
          )
          and max by (namespace, job) (increase(bayesctr_feedback_learned_clicks_total{job="bayesctr"}[1h])) > 200
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The model predicts {{ $value | printf "%.2f" }} times the actual clicks.
          runbook: docs/guides/monitoring.md#bayesctrmiscalibrated

      - alert: BayesctrLoglossRose
        expr: |
          max by (namespace, job) (avg_over_time(bayesctr_feedback_logloss{job="bayesctr"}[1h]))
          / max by (namespace, job) (avg_over_time(bayesctr_feedback_logloss{job="bayesctr"}[1h] offset 1d)) > 1.25
          and max by (namespace, job) (increase(bayesctr_feedback_learned_clicks_total{job="bayesctr"}[1h])) > 200
          and max by (namespace, job) (increase(bayesctr_feedback_learned_clicks_total{job="bayesctr"}[1h] offset 1d)) > 200
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Log-loss is {{ $value | printf "%.2f" }} times yesterday's.
          runbook: docs/guides/monitoring.md#bayesctrloglossrose

      # Some fields, such as user ids, are normally unseen or missing, so this alerts on an increase.
      - alert: BayesctrFieldChanged
        expr: |
          (
            sum by (namespace, job, field, kind) (rate(bayesctr_field_values_total{job="bayesctr", kind=~"unseen|missing"}[30m]))
            / ignoring (kind) group_left
            sum by (namespace, job, field) (rate(bayesctr_field_values_total{job="bayesctr"}[30m]))
          ) - (
            sum by (namespace, job, field, kind) (rate(bayesctr_field_values_total{job="bayesctr", kind=~"unseen|missing"}[30m] offset 1d))
            / ignoring (kind) group_left
            sum by (namespace, job, field) (rate(bayesctr_field_values_total{job="bayesctr"}[30m] offset 1d))
          ) > 0.25
          and on (namespace, job) sum by (namespace, job) (increase(bayesctr_sampled_requests_total{job="bayesctr"}[30m])) > 500
          and on (namespace, job) sum by (namespace, job) (increase(bayesctr_sampled_requests_total{job="bayesctr"}[30m] offset 1d)) > 500
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.field }} is {{ $labels.kind }} for {{ $value | humanizePercentage }} more of the candidates than yesterday."
          runbook: docs/guides/monitoring.md#bayesctrfieldchanged
