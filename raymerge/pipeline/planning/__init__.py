"""The check: from a job to a plan, with its checkpoints found and its rows read."""
