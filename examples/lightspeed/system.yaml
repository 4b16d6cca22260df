# yaml-language-server: $schema=../../schemas/system-config.schema.json
#
# This pair is scored offline by rules, so it needs no agent and no key:
#   eval-pipeline run --system-config system.yaml --eval-data eval_data.yaml

agents:
  enabled: false  # true asks the agent below, and ignores the responses in the data
  default:
    agent: library
  library:
    type: http_api
    api_base: http://localhost:8080
    endpoint_type: query

metrics_metadata:
  turn_level:
    custom:keywords_eval:
      default: true  # runs on every turn that lists no metrics
      description: The reply has the facts that a reader needs
    custom:tool_eval:
      ordered: false
    nlp:rouge:
      threshold: 0.4
      rouge_type: rougeL

storage:
  - type: file
    output_dir: ./eval_output
