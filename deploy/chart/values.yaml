image:
  repository: ""  # required: build it from deploy/Dockerfile
  tag: ""  # default: the chart's appVersion
  pullSecrets: []

region: ""  # required: the buckets' AWS region
reportsBucket: ""  # manifests and reports; without it every suite is Pending
storeBucket: ""  # required: transcripts and logs, which no tenant may read

# While the Argo runner is still enabled: only suites annotated `eval-pipeline/shadow: "true"` run,
# and their phase and score are left to that runner.
shadow: false
runDeadline: 4h
maxConcurrentRuns: 10
maxRunsPerPlatform: 3  # so that one tenant cannot occupy every run slot
runRetries: 3

# The URLs that a tenant's runs may call. `*` is a port, or part of one label of a host.
gateways:
  - http://{platform}-gateway.tenants-{platform}.svc.cluster.local:8080
candidates: []  # such as http://*-canary.tenants-{platform}.svc.cluster.local:8080
tenantNamespace: tenants-{platform}  # EvalRequests are also accepted from this namespace
sharedNamespaces: []  # where suites may use the Platforms and manifests of several tenants

systemConfig: {}  # judges, metrics, prices and ceilings
plugins: []  # modules in the image that register metrics
env: {}  # for every pod
envSecrets: []  # Secrets with judges' keys, for runs and code servers

alerts:
  existingSecret: ""  # with the key `webhook-url`; only the code servers receive it
  # NetworkPolicy peers of the webhook. Set them only if another policy already restricts the code
  # servers' egress: on its own, this policy would deny them all other destinations.
  egressTo: []
  egressPort: 443

# One code location each. Every suite must be in exactly one.
shards:
  - name: all
    namespaces: []
    selector: ""

serviceAccountAnnotations:  # for IRSA; EKS Pod Identity needs none
  run: {}
  code: {}
  dagster: {}

postgresql:
  host: ""  # an external database; default: one that the chart runs
  port: 5432
  user: dagster
  database: dagster
  # libpq parameters, such as sslmode: require. Without these, a dropped connection blocks for hours.
  params: {connect_timeout: 10, keepalives_idle: 30, keepalives_interval: 10, tcp_user_timeout: 60000}
  existingSecret: ""  # with the key `postgresql-password`; default: one is generated
  image: postgres:17
  storage: 10Gi
  storageClass: ""

code:
  port: 4000

ui:
  enabled: true
  allowFrom: []  # NetworkPolicy peers. The UI has no login; `kubectl port-forward` needs none.

gate:
  analysisTemplate: false  # needs Argo Rollouts
  namespaces: []  # the namespaces whose Rollouts use the template
  # A CiliumNetworkPolicy for the API server. `auto`: if the cluster has Cilium, or if the chart
  # is rendered offline with no apiServerCIDRs.
  cilium: auto
  apiServerCIDRs: []  # required without Cilium: kubectl get endpointslice kubernetes
  apiServerPorts: [443, 6443]  # the ports of the API server's endpoints, not of its Service

resources:
  run: {requests: {cpu: 500m, memory: 1Gi}, limits: {memory: 4Gi}}
  code: {requests: {cpu: 250m, memory: 1Gi}, limits: {memory: 3Gi}}
  daemon: {requests: {cpu: 250m, memory: 512Mi}, limits: {memory: 2Gi}}
  ui: {requests: {cpu: 100m, memory: 512Mi}, limits: {memory: 2Gi}}
  postgresql: {requests: {cpu: 100m, memory: 256Mi}, limits: {memory: 1Gi}}
  gate: {requests: {cpu: 50m, memory: 256Mi}, limits: {memory: 512Mi}}

dagster: {}  # merged over the generated dagster.yaml
