"""Reads what was recorded, and judges it. Needs no framework."""
