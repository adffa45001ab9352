"""Trainings written without sight of the rules. Never tune on them."""
