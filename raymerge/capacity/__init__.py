"""The memory plan: what each stage takes, and whether a machine has it."""
