"""Alerts: which events deserve one, how they wait, and how they are sent."""
