"""Trainings on which the rules are tuned."""
