{{/* dagster.yaml */}}
{{- define "instance" -}}
telemetry: {enabled: false}
nux: {enabled: false}
{{- with .Values.postgresql }}
storage:
  postgres:
    postgres_db:
      hostname: {{ .host | default (printf "%s-postgresql" $.Release.Name) | quote }}
      port: {{ .port }}
      username: {{ quote .user }}
      password: {env: DAGSTER_PG_PASSWORD}
      db_name: {{ quote .database }}
      params: {{ toJson .params }}
{{- end }}
local_artifact_storage:
  module: dagster.core.storage.root
  class: LocalArtifactStorage
  config: {base_dir: /tmp/dagster}
compute_logs:
  module: dagster_aws.s3.compute_log_manager
  class: S3ComputeLogManager
  config:
    bucket: {{ quote .Values.storeBucket }}
    prefix: logs
    skip_empty_files: true
concurrency:
  runs:
    max_concurrent_runs: {{ .Values.maxConcurrentRuns }}
    # One concurrent run for each route. A pool alone does not limit its first runs.
    tag_concurrency_limits:
      - {key: eval-pipeline/route, value: {applyLimitPerUniqueValue: true}, limit: 1}
      - key: eval-pipeline/platform
        value: {applyLimitPerUniqueValue: true}
        limit: {{ .Values.maxRunsPerPlatform }}
  pools: {granularity: run, default_limit: 1}
run_monitoring:
  enabled: true
  poll_interval_seconds: 15
  start_timeout_seconds: 900
  max_resume_run_attempts: 0  # a retry resumes instead, from the store
run_retries:
  enabled: true
  max_retries: {{ .Values.runRetries }}
sensors: {use_threads: true, num_workers: 8}
schedules: {use_threads: true, num_workers: 8}
retention:
  sensor: {purge_after_days: {skipped: 1, failure: 7, success: 30}}
  schedule: {purge_after_days: {skipped: 1, failure: 30, success: 30}}
run_launcher:
  module: eval_pipeline.defs.cluster.launcher
  class: OutageTolerantRunLauncher
  config:
    job_namespace: {{ quote .Release.Namespace }}
    job_image: {{ include "image" . }}
    image_pull_secrets: {{ toJson .Values.image.pullSecrets }}
    service_account_name: {{ .Release.Name }}-run
    # For the pod of a sharded run, which only creates the Jobs of its steps.
    coordinator_service_account_name: {{ .Release.Name }}-dagster
    instance_config_map: {{ .Release.Name }}-config
    dagster_home: /etc/eval-pipeline
    postgres_password_secret: {{ include "passwordSecret" . }}
    env_config_maps: [{{ .Release.Name }}-env]
    env_secrets: {{ toJson .Values.envSecrets }}
    labels: {{- include "labels" (list . "run") | nindent 6 }}
    # A user who can launch a run must not be able to set its image, ServiceAccount or mounts.
    only_allow_user_defined_k8s_config_fields: {container_config: {env: true}}
    only_allow_user_defined_env_vars: [EVAL_PIPELINE_SHARD]
    run_k8s_config:
      pod_spec_config:
        enableServiceLinks: false
        securityContext: {{- include "podSecurity" 10001 | nindent 10 }}
        volumes: {{- include "volumes" . | nindent 10 }}
      container_config:
        securityContext: {{- include "containerSecurity" . | nindent 10 }}
        volumeMounts: {{- include "mounts" . | nindent 10 }}
        resources: {{ toJson .Values.resources.run }}
{{- end }}
