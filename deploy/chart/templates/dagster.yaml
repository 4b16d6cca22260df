{{- $workspace := "/etc/eval-pipeline/workspace.yaml" }}
{{- $daemon := dict
  "command" (list "dagster-daemon" "run" "--workspace" $workspace)
  "livenessProbe" (dict "exec" (dict "command" (list "dagster-daemon" "liveness-check"))
    "initialDelaySeconds" 120 "periodSeconds" 120 "timeoutSeconds" 60)
}}
{{ include "deployment" (dict "root" . "name" "daemon" "component" "daemon" "account" "dagster"
  "container" $daemon) }}
{{- if .Values.ui.enabled }}
{{- $ui := dict
  "command" (list "dagster-webserver" "--host" "0.0.0.0" "--port" "3000" "--workspace" $workspace)
  "readinessProbe" (dict "httpGet" (dict "path" "/server_info" "port" 3000) "timeoutSeconds" 10)
}}
---
{{ include "deployment" (dict "root" . "name" "ui" "component" "ui" "account" "dagster"
  "container" $ui) }}
---
{{ include "service" (dict "root" . "name" "ui" "port" 3000) }}
{{- end }}
