"""Scheduling, caching and the step loop."""
