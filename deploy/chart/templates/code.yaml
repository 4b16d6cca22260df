{{- if hasKey .Values.env "EVAL_PIPELINE_WEBHOOK_URL" }}
{{- fail "env is stored in a ConfigMap: put the webhook's URL in alerts.existingSecret" }}
{{- end }}
{{- $port := toString .Values.code.port }}
{{- range .Values.shards }}
{{- $name := printf "code-%s" .name }}
{{- $forRuns := dict "k8s" (dict "env_vars" (list (printf "EVAL_PIPELINE_SHARD=%s" .name))) }}
{{- /* With too few threads, ticks blocked by an outage starve the heartbeat of the process that
  loaded the definitions. That process then exits, and Dagster does not restart it. */}}
{{- $env := dict
  "DAGSTER_CODE_SERVER_MAX_WORKERS" 64
  "DAGSTER_GRPC_MAX_WORKERS" 64
  "EVAL_PIPELINE_SHARD" .name
  "EVAL_PIPELINE_NAMESPACES" (join " " .namespaces)
  "EVAL_PIPELINE_SELECTOR" (.selector | default "")
  "DAGSTER_CONTAINER_CONTEXT" (toJson $forRuns)
}}
{{- /* Without a timeout, a reload that hangs blocks all later ones while the probe passes. */}}
{{- $container := dict
  "command" (list "dagster" "code-server" "start" "--host" "0.0.0.0" "--port" $port
    "--module-name" "eval_pipeline.definitions" "--location-name" .name
    "--startup-timeout" "150" "--heartbeat-ttl" "300")
  "readinessProbe" (dict "tcpSocket" (dict "port" $.Values.code.port) "periodSeconds" 5)
  "livenessProbe" (dict
    "exec" (dict "command" (list "python" "-m" "eval_pipeline.defs.cluster.probe" $port))
    "initialDelaySeconds" 60 "periodSeconds" 60 "timeoutSeconds" 45)
}}
---
{{ include "deployment" (dict "root" $ "name" $name "component" "code" "account" "code"
  "env" $env "secrets" $.Values.envSecrets "webhookSecret" $.Values.alerts.existingSecret
  "container" $container) }}
---
{{ include "service" (dict "root" $ "name" $name "port" $port) }}
{{- end }}
