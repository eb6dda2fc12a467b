{{- if .Values.poolCheck.enabled }}
apiVersion: batch/v1
kind: Job
metadata:
  # A Job can't be changed, so each upgrade makes a new one.
  name: {{ include "preflight.name" . }}-pool-{{ .Release.Revision }}
  labels: {{- include "preflight.labels" . | nindent 4 }}
spec:
  {{- include "preflight.job" (dict "root" . "run" .Values.poolCheck "folder" "pool" "flags" list) | nindent 2 }}
{{- end }}
