{{- define "image" -}}
{{ required "image.repository is required" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "passwordSecret" -}}
{{ .Values.postgresql.existingSecret | default (printf "%s-postgresql" .Release.Name) }}
{{- end }}

{{/* Arguments: the root context and a component name. */}}
{{- define "labels" -}}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* The `restricted` Pod Security level. The first template's argument is a user id. */}}
{{- define "podSecurity" -}}
runAsNonRoot: true
runAsUser: {{ . }}
runAsGroup: {{ . }}
fsGroup: {{ . }}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{- define "volumes" -}}
- {name: config, configMap: {name: {{ .Release.Name }}-config}}
- {name: scratch, emptyDir: {}}
{{- end }}

{{- define "mounts" -}}
- {name: config, mountPath: /etc/eval-pipeline, readOnly: true}
- {name: scratch, mountPath: /tmp}
{{- end }}

{{/* Arguments: root, name, component, account, and the container's specific fields. */}}
{{- define "deployment" -}}
{{- $root := .root -}}
{{- $labels := printf "%s\napp.kubernetes.io/name: %s" (include "labels" (list $root .component)) .name -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $root.Release.Name }}-{{ .name }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        checksum/config: {{ include (print $root.Template.BasePath "/config.yaml") $root | sha256sum }}
    spec:
      serviceAccountName: {{ $root.Release.Name }}-{{ .account }}
      enableServiceLinks: false
      imagePullSecrets: {{ toJson $root.Values.image.pullSecrets }}
      securityContext: {{- include "podSecurity" 10001 | nindent 8 }}
      volumes: {{- include "volumes" $root | nindent 8 }}
      containers:
        - name: {{ .component }}
          image: {{ include "image" $root }}
          securityContext: {{- include "containerSecurity" $root | nindent 12 }}
          volumeMounts: {{- include "mounts" $root | nindent 12 }}
          resources: {{ index $root.Values.resources .component | toJson }}
          envFrom:
            - configMapRef: {name: {{ $root.Release.Name }}-env}
            {{- range .secrets }}
            - secretRef: {name: {{ . }}}
            {{- end }}
          env:
            - name: DAGSTER_PG_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ include "passwordSecret" $root }}, key: postgresql-password}
            {{- with .webhookSecret }}
            - name: EVAL_PIPELINE_WEBHOOK_URL
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: webhook-url}
            {{- end }}
            {{- range $name, $value := .env }}
            - {name: {{ $name }}, value: {{ quote $value }}}
            {{- end }}
          {{- toYaml .container | nindent 10 }}
{{- end }}

{{/* Arguments: root, name and port. */}}
{{- define "service" -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ .root.Release.Name }}-{{ .name }}
spec:
  selector:
    app.kubernetes.io/instance: {{ quote .root.Release.Name }}
    app.kubernetes.io/name: {{ .name }}
  ports: [{port: {{ .port }}}]
{{- end }}
