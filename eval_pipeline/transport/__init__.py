"""The call path of agents and judges: retries, rate limits, cost budget and chat formats."""
