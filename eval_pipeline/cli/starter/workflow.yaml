name: Evaluate the agent

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read
  actions: read # to download the base branch's reports

jobs:
  evaluate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.14"
      # Set the repository variable to where you install eval-pipeline from: a wheel or a git URL.
      - run: pip install "${SOURCE:?set the repository variable EVAL_PIPELINE_SOURCE}"
        env:
          SOURCE: ${{ vars.EVAL_PIPELINE_SOURCE }}
      # An API error fails this step, so that an outage cannot disable the comparison.
      - name: Download the reports of the base branch's last passed run
        if: github.event_name == 'pull_request'
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          run_id=$(gh run list --workflow "$GITHUB_WORKFLOW" --branch "$GITHUB_BASE_REF" \
            --event push --status success --limit 1 --json databaseId --jq '.[].databaseId')
          artifact_id=""
          if [ -n "$run_id" ]; then
            artifact_id=$(gh api "repos/$GH_REPO/actions/runs/$run_id/artifacts?name=evaluation" \
              --jq '.artifacts[] | select(.expired | not) | .id')
          fi
          if [ -n "$artifact_id" ]; then
            gh run download "$run_id" --name evaluation --dir "$RUNNER_TEMP/baseline"
            echo "BASELINE=$RUNNER_TEMP/baseline" >> "$GITHUB_ENV"
          else
            message="No baseline: $GITHUB_BASE_REF has no reports of a passed run, so regressions are not tested."
            echo "::warning::$message"
            printf '%s\n\n' "$message" >> "$GITHUB_STEP_SUMMARY"
          fi
      # Only a verdict of `passed` exits 0.
      - name: Evaluate
        run: >-
          eval-pipeline run cases.csv --agent agent.py:answer --name my-agent --output-dir reports
          ${BASELINE:+--baseline "$BASELINE"}
      - name: Write the summary to the job page
        if: always() && hashFiles('reports/summary.md') != ''
        run: cat reports/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: evaluation
          path: reports
          overwrite: true # when the job is run again
