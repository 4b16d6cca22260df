{{- if eq (required "storeBucket is required" .Values.storeBucket) .Values.reportsBucket }}
{{- fail "storeBucket must not be reportsBucket: it holds every tenant's transcripts" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-config
data:
  dagster.yaml: |
    {{- mergeOverwrite (include "instance" . | fromYaml) .Values.dagster | toYaml | nindent 4 }}
  workspace.yaml: |
    load_from:
      {{- range .Values.shards }}
      - grpc_server:
          location_name: {{ quote .name }}
          host: {{ $.Release.Name }}-code-{{ .name }}
          port: {{ $.Values.code.port }}
      {{- end }}
  system.yaml: |
    {{- toYaml .Values.systemConfig | nindent 4 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-env
data:
  DAGSTER_HOME: /etc/eval-pipeline
  DAGSTER_DISABLE_TELEMETRY: "1"  # otherwise its uploader writes to the read-only home directory
  AWS_DEFAULT_REGION: {{ required "region is required" .Values.region | quote }}
  EVAL_PIPELINE_CLUSTER: "1"
  EVAL_PIPELINE_STORE: s3://{{ .Values.storeBucket }}/store
  EVAL_PIPELINE_REPORTS_BUCKET: {{ quote .Values.reportsBucket }}
  EVAL_PIPELINE_SHADOW: {{ quote .Values.shadow }}
  EVAL_PIPELINE_RUN_DEADLINE: {{ quote .Values.runDeadline }}
  EVAL_PIPELINE_GATEWAYS: {{ join " " .Values.gateways | quote }}
  EVAL_PIPELINE_CANDIDATES: {{ join " " .Values.candidates | quote }}
  EVAL_PIPELINE_TENANT_NAMESPACE: {{ quote .Values.tenantNamespace }}
  EVAL_PIPELINE_SHARED_NAMESPACES: {{ join " " .Values.sharedNamespaces | quote }}
  EVAL_PIPELINE_PLUGINS: {{ join " " .Values.plugins | quote }}
  {{- if .Values.systemConfig }}
  EVAL_PIPELINE_SYSTEM_CONFIG: /etc/eval-pipeline/system.yaml
  {{- end }}
  {{- range $name, $value := .Values.env }}
  {{ $name }}: {{ quote $value }}
  {{- end }}
