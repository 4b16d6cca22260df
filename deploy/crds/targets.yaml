# For clusters without the eks-agent-platform operator, which installs its own.
# No controller fills in their status there, so it is applied along with the spec.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: platforms.platform.nanohype.dev
spec:
  group: platform.nanohype.dev
  scope: Namespaced
  names: {kind: Platform, plural: platforms, singular: platform}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          description: A tenant. Its name is its prefix in the reports bucket.
          properties:
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: agentfleets.agents.nanohype.dev
spec:
  group: agents.nanohype.dev
  scope: Namespaced
  names: {kind: AgentFleet, plural: agentfleets, singular: agentfleet}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          description: Agents, each with a system prompt and a model route.
          properties:
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: modelgateways.agents.nanohype.dev
spec:
  group: agents.nanohype.dev
  scope: Namespaced
  names: {kind: ModelGateway, plural: modelgateways, singular: modelgateway}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          description: A Platform's model routes and their URLs.
          properties:
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
