"""Workers, and the executors that run work on them: this process, or Ray."""
