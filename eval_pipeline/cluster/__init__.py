"""EvalSuites in a Kubernetes cluster: discovery, result publishing and the release gate."""
