"""Alerts to a Slack-compatible webhook about changed and missing verdicts."""
