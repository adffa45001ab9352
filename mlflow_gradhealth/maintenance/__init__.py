"""Keeps the side store in step with the tracking server: `sync` adds to it, and `gc` takes away."""
