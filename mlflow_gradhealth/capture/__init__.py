"""What every framework shares: counting steps, the schedule, statistics, rows and checkpoints."""
