"""Reads EvalSuite resources, and the AgentFleet and ModelGateway that define their agents."""
