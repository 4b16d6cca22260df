"""OpenTelemetry traces as a suite of recorded conversations."""
