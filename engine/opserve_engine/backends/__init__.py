"""Fits compiled graphs to a device, and runs them there."""
