{{- define "peers" -}}
- podSelector:
    matchLabels: {app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: {{ toJson (rest .) }}}
{{- end }}
# The UI and the code servers have no authentication, so ingress is denied unless allowed below.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-closed
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: {{ quote .Release.Name }}}
  policyTypes: [Ingress]
{{- $open := list
  (list "code" .Values.code.port (include "peers" (list . "daemon" "ui")))
  (list "postgresql" .Values.postgresql.port (include "peers" (list . "daemon" "ui" "code" "run")))
}}
{{- with .Values.ui.allowFrom }}
{{- $open = append $open (list "ui" 3000 (toYaml .)) }}
{{- end }}
{{- range $open }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-{{ first . }}
spec:
  podSelector:
    matchLabels: {{- include "labels" (list $ (first .)) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ index . 1 }}}]
      from: {{- last . | nindent 8 }}
{{- end }}
{{- with .Values.alerts.egressTo }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-alerts
spec:
  podSelector:
    matchLabels: {{- include "labels" (list $ "code") | nindent 6 }}
  policyTypes: [Egress]
  egress:
    - ports: [{port: {{ $.Values.alerts.egressPort }}}]
      to: {{- toYaml . | nindent 8 }}
{{- end }}
