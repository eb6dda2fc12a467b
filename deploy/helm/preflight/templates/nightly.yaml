{{- if .Values.nightly.enabled }}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ include "preflight.name" . }}-nightly
  labels: {{- include "preflight.labels" . | nindent 4 }}
spec:
  schedule: {{ quote .Values.nightly.schedule }}
  timeZone: {{ quote .Values.nightly.timeZone }}
  concurrencyPolicy: Forbid
  # A missed night is not made up for in working hours.
  startingDeadlineSeconds: 3600
  failedJobsHistoryLimit: 3
  jobTemplate:
    spec:
      {{- include "preflight.job" (dict "root" . "run" .Values.nightly "folder" "nightly" "flags" (list "--free-only")) | nindent 6 }}
{{- end }}
