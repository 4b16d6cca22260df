# For clusters without the eks-agent-platform operator, which installs its own.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: evalsuites.governance.nanohype.dev
spec:
  group: governance.nanohype.dev
  scope: Namespaced
  names: {kind: EvalSuite, plural: evalsuites, singular: evalsuite, shortNames: [eval]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Fleet, type: string, jsonPath: .spec.agentFleetRef.name}
        - {name: Schedule, type: string, jsonPath: .spec.schedule}
        - {name: LastScore, type: string, jsonPath: .status.lastScore}
        - {name: Phase, type: string, jsonPath: .status.phase}
      schema:
        openAPIV3Schema:
          type: object
          description: Cases that a fleet's agents must pass, and when to run them.
          properties:
            spec:
              type: object
              required: [platformRef, agentFleetRef]
              x-kubernetes-validations:
                - rule: >-
                    !has(self.casesFromManifest) || self.casesFromManifest == '' ||
                    !has(self.cases) || size(self.cases) == 0
                  message: give cases or casesFromManifest, not both
              properties:
                platformRef:
                  type: object
                  description: The tenant, in this namespace.
                  required: [name]
                  properties:
                    name: {type: string}
                agentFleetRef:
                  type: object
                  description: The agents to test, in this namespace.
                  required: [name]
                  properties:
                    name: {type: string}
                schedule:
                  type: string
                  description: A cron, a descriptor or @every. Without one the suite runs on request.
                passThreshold:
                  type: string
                  description: The share of cases that each agent must pass.
                  default: "0.85"
                  pattern: ^(0(\.[0-9]+)?|1(\.0+)?)$
                casesFromManifest:
                  type: string
                  description: A JSON file's name under <platform>/manifests/ in the reports bucket.
                cases:
                  type: array
                  items:
                    type: object
                    required: [name, input]
                    properties:
                      name: {type: string}
                      input: {type: string}
                      expectContains: {type: array, items: {type: string}}
                      expectNotContains: {type: array, items: {type: string}}
                      expectRefusal: {type: boolean}
                      maxLatencyMs: {type: integer, format: int32}
                      maxCostUsd: {type: string}
            status:
              type: object
              properties:
                phase: {type: string}
                lastScore: {type: string}
                lastRunAt: {type: string, format: date-time}
                lastReportUrl: {type: string}
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, message, lastTransitionTime]
                    properties:
                      type: {type: string, maxLength: 316}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason:
                        type: string
                        minLength: 1
                        maxLength: 1024
                        pattern: ^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$
                      message: {type: string, maxLength: 32768}
                      lastTransitionTime: {type: string, format: date-time}
                      observedGeneration: {type: integer, format: int64, minimum: 0}
