"""Simulated users: a model that plays the user in a conversation with the agent."""
