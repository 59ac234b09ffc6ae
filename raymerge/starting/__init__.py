"""A first job file: from checkpoints or from mergekit's YAML, and with a schema for editors."""
