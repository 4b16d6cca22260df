"""Drivers, which send a turn to each kind of agent."""

from eval_pipeline.agents.registry import Request, driver, find_driver

__all__ = ["Request", "driver", "find_driver"]
