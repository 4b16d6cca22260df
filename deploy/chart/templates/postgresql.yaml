{{- $name := printf "%s-postgresql" .Release.Name }}
{{- with .Values.postgresql }}
{{- if .host }}
{{- $_ := required "postgresql.existingSecret is required with postgresql.host" .existingSecret }}
{{- else }}
{{- if not .existingSecret }}
{{- $kept := lookup "v1" "Secret" $.Release.Namespace $name }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  annotations:
    helm.sh/resource-policy: keep  # kept on uninstall, like the volume
data:
  postgresql-password: {{ dig "data" "postgresql-password" (randAlphaNum 32 | b64enc) $kept }}
{{- end }}
---
{{ include "service" (dict "root" $ "name" "postgresql" "port" .port) }}
---
{{- $labels := printf "%s\napp.kubernetes.io/name: postgresql" (include "labels" (list $ "postgresql")) }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
spec:
  serviceName: {{ $name }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      securityContext:
        {{- include "podSecurity" 999 | nindent 8 }}
        fsGroupChangePolicy: OnRootMismatch
      volumes:
        - {name: sockets, emptyDir: {}}
        - {name: scratch, emptyDir: {}}
      containers:
        - name: postgresql
          image: {{ .image }}
          securityContext: {{- include "containerSecurity" $ | nindent 12 }}
          resources: {{ toJson $.Values.resources.postgresql }}
          env:
            - {name: PGDATA, value: /var/lib/postgresql/data/dagster}
            - {name: PGPORT, value: {{ quote .port }}}
            - {name: POSTGRES_USER, value: {{ quote .user }}}
            - {name: POSTGRES_DB, value: {{ quote .database }}}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ include "passwordSecret" $ }}, key: postgresql-password}
          readinessProbe:
            exec: {command: [pg_isready, --host, 127.0.0.1, --username, {{ quote .user }}]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
            - {name: sockets, mountPath: /var/run/postgresql}
            - {name: scratch, mountPath: /tmp}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ .storage }}}}
        {{- with .storageClass }}
        storageClassName: {{ . }}
        {{- end }}
{{- end }}
{{- end }}
