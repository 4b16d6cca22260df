apiVersion: v2
name: eval-pipeline
description: Runs a cluster's EvalSuites on Dagster, and publishes their scores and reports.
version: 0.3.0
appVersion: "0.3.0"
kubeVersion: ">=1.29.0-0"
