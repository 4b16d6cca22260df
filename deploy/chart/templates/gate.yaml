{{- $name := printf "%s-gate" .Release.Name }}
{{- $labels := include "labels" (list . "gate") }}
{{- if .Values.gate.analysisTemplate }}
apiVersion: argoproj.io/v1alpha1
kind: ClusterAnalysisTemplate
metadata:
  name: {{ $name }}
spec:
  args:
    - {name: suite}  # NAMESPACE/NAME
    - {name: candidate, value: none}
    - {name: timeout, value: 30m}
  metrics:
    - name: eval-suite
      count: 1
      failureLimit: 0
      provider:
        job:
          spec:
            backoffLimit: 0  # a retry would re-evaluate a failed suite, which could then pass
            template:
              metadata:
                labels: {{- $labels | nindent 18 }}
              spec:
                restartPolicy: Never
                serviceAccountName: {{ $name }}
                imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
                securityContext: {{- include "podSecurity" 10001 | nindent 18 }}
                containers:
                  - name: gate
                    image: {{ include "image" . }}
                    securityContext: {{- include "containerSecurity" . | nindent 22 }}
                    resources: {{ toJson .Values.resources.gate }}
                    env:
                      - name: OWN_NAMESPACE
                        valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
                    command:
                      - eval-pipeline
                      - gate
                      - --fresh
                      - --request-namespace=$(OWN_NAMESPACE)
                      - {{ quote "--candidate={{args.candidate}}" }}
                      - {{ quote "--timeout={{args.timeout}}" }}
                      - "--"  # otherwise a suite named `--help` would exit 0
                      - {{ quote "{{args.suite}}" }}
{{- end }}
{{- $cilium := toString .Values.gate.cilium }}
{{- if not (has $cilium (list "auto" "true" "false")) }}
{{- fail "gate.cilium must be auto, true or false" }}
{{- end }}
{{- if and .Values.gate.namespaces (eq $cilium "auto") }}
{{- /* `helm template` has no access to the cluster's APIs, and its `lookup` returns nothing. */}}
{{- $cilium = or
  (.Capabilities.APIVersions.Has "cilium.io/v2")
  (.Capabilities.APIVersions.Has "cilium.io/v2/CiliumNetworkPolicy")
  (not (or .Values.gate.apiServerCIDRs (lookup "v1" "Namespace" "" "kube-system")))
  | toString
}}
{{- end }}
{{- range .Values.gate.namespaces }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}, namespace: {{ quote . }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}, namespace: {{ quote . }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $.Release.Name }}-requester}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote . }}}
{{- if eq $cilium "true" }}
---
# Cilium identifies the API server as an entity, which no ipBlock matches.
apiVersion: cilium.io/v2
kind: CiliumNetworkPolicy
metadata: {name: {{ $name }}, namespace: {{ quote . }}}
spec:
  endpointSelector:
    matchLabels: {{- $labels | nindent 6 }}
  egress:
    - toEntities: [kube-apiserver]
      toPorts:
        - ports:
            {{- range $.Values.gate.apiServerPorts }}
            - {port: {{ quote . }}, protocol: TCP}
            {{- end }}
{{- else if not $.Values.gate.apiServerCIDRs }}
{{- fail "gate.apiServerCIDRs is required with gate.namespaces on a cluster without Cilium" }}
{{- end }}
{{- if $.Values.gate.apiServerCIDRs }}
---
# Tenant namespaces deny egress to the API server, which is all that the gate calls.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: {{ $name }}, namespace: {{ quote . }}}
spec:
  podSelector:
    matchLabels: {{- $labels | nindent 6 }}
  policyTypes: [Egress]
  egress:
    - to:
        {{- range $.Values.gate.apiServerCIDRs }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
      ports:
        {{- range $.Values.gate.apiServerPorts }}
        - port: {{ . }}
        {{- end }}
{{- end }}
{{- end }}
