"""Errors, option declarations and event kinds: what every other layer may use."""
