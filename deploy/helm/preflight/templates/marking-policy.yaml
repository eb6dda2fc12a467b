{{- if and .Values.mark (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) }}
{{- $clusterName := include "preflight.clusterName" . }}
# RBAC can only allow or deny a patch as a whole. This holds it to preflight's own key.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $clusterName }}
  labels: {{- include "preflight.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - name: coordinator
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ include "preflight.name" . }}"
  variables:
    - {name: key, expression: '"cluster-preflight/bad"'}
  validations:
    {{- range list "labels" "annotations" }}
    - message: preflight may change no other of a node's {{ . }}
      expression: >-
        [object, oldObject].all(a, [object, oldObject].all(b,
          a.metadata.?{{ . }}.orValue({}).all(k, k == variables.key ||
            b.metadata.?{{ . }}[?k] == a.metadata.?{{ . }}[?k])))
    {{- end }}
    - message: preflight may change no other taint, and may not cordon
      expression: >-
        object.spec.?taints.orValue([]).filter(t, t.key != variables.key || t.effect != "NoSchedule") ==
          oldObject.spec.?taints.orValue([]).filter(t, t.key != variables.key || t.effect != "NoSchedule")
        && object.spec.?unschedulable == oldObject.spec.?unschedulable
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $clusterName }}
  labels: {{- include "preflight.labels" . | nindent 4 }}
spec:
  policyName: {{ $clusterName }}
  validationActions: [Deny]
{{- end }}
