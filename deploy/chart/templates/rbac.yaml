{{- $name := .Release.Name }}
{{- range $account, $annotations := .Values.serviceAccountAnnotations }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-{{ $account }}
  annotations: {{ toJson $annotations }}
{{- end }}
---
# The permissions to compute a suite's fingerprint. Also for users of `eval-pipeline gate`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-reader
rules:
  - {apiGroups: [governance.nanohype.dev], resources: [evalsuites], verbs: [get]}
  - {apiGroups: [agents.nanohype.dev], resources: [agentfleets, modelgateways], verbs: [list]}
  - {apiGroups: [platform.nanohype.dev], resources: [platforms], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-publisher
rules:
  - {apiGroups: [governance.nanohype.dev], resources: [evalsuites], verbs: [list]}
  - {apiGroups: [governance.nanohype.dev], resources: [evalsuites/status], verbs: [patch]}
  - {apiGroups: [eval-pipeline.internal], resources: [evalrequests], verbs: [get, list, delete]}
  - {apiGroups: [eval-pipeline.internal], resources: [evalrequests/status], verbs: [patch]}
---
# For `eval-pipeline request` and `gate --fresh`. Bind it in one namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-requester
rules:
  - {apiGroups: [eval-pipeline.internal], resources: [evalrequests], verbs: [create, get]}
{{- range $role, $accounts := dict "reader" (list "run" "code") "publisher" (list "code") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-{{ $role }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-{{ $role }}}
subjects:
  {{- range $accounts }}
  - {kind: ServiceAccount, name: {{ $name }}-{{ . }}, namespace: {{ quote $.Release.Namespace }}}
  {{- end }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-launcher
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, get, list, delete]}
  - {apiGroups: [batch], resources: [jobs/status], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, delete]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-launcher
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-launcher}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-dagster, namespace: {{ quote .Release.Namespace }}}
