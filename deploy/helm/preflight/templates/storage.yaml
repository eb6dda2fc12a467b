apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "preflight.name" . }}
  labels: {{- include "preflight.labels" . | nindent 4 }}
data:
  preflight.toml: {{ toJson .Values.config }}
{{- if not .Values.reports.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "preflight.name" . }}
  labels: {{- include "preflight.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ quote .Values.reports.accessMode }}]
  {{- if kindIs "string" .Values.reports.storageClassName }}
  storageClassName: {{ quote .Values.reports.storageClassName }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote .Values.reports.size }}
{{- end }}
