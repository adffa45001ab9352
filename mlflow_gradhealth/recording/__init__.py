"""Turns what a framework measured into rows, and carries them off the training thread."""
