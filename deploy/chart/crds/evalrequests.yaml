apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: evalrequests.eval-pipeline.internal
spec:
  group: eval-pipeline.internal
  scope: Namespaced
  names: {kind: EvalRequest, plural: evalrequests, singular: evalrequest}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}  # a subresource, so that the requester cannot write the result
      additionalPrinterColumns:
        - {name: Suite, type: string, jsonPath: .spec.suiteRef.name}
        - {name: Candidate, type: string, jsonPath: .spec.candidate.endpoint}
        - {name: Score, type: string, jsonPath: .status.score}
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          description: Requests one run of an EvalSuite. Its status receives that run's result.
          required: [spec]
          properties:
            spec:
              type: object
              required: [suiteRef]
              x-kubernetes-validations:
                - {rule: self == oldSelf, message: a request cannot be changed}
              properties:
                suiteRef:
                  type: object
                  required: [name]
                  properties:
                    name:
                      type: string
                      maxLength: 253
                      pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                    namespace:
                      type: string
                      description: Defaults to the request's namespace.
                      maxLength: 63
                      pattern: ^[a-z0-9]([a-z0-9-]*[a-z0-9])?$
                candidate:
                  type: object
                  description: An endpoint to call instead of the gateway. The suite's status is not updated.
                  required: [endpoint]
                  properties:
                    endpoint: {type: string, minLength: 1, maxLength: 1000}
                    api: {type: string, enum: [OpenAI, Anthropic]}
                startWithinSeconds:
                  type: integer
                  description: The request expires if no run has been launched within this time.
                  default: 1800
                  minimum: 1
                  maximum: 315360000
            status:
              type: object
              properties:
                phase: {type: string}
                message: {type: string}
                evaluation: {type: string}
                fingerprint: {type: string}
                score: {type: string}
                reportUrl: {type: string}
                collectedAt: {type: string, format: date-time}
