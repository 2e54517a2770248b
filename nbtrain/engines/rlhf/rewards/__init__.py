"""Rewards that need no framework: functions, checks against a column, and their weighted sum."""
