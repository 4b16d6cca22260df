# The suites that `eval-pipeline dev` loads into Dagster.
# An entry's keys are the flags of `eval-pipeline run`, with _ for -.
suites:
  - name: my-agent
    files: [cases.csv]
    agent: agent.py:answer
    pass_threshold: "0.85"
    schedule: "0 6 * * *"
    # judge: [openai/gpt-6-luna]  # compares `expected` by meaning; needs OPENAI_API_KEY
