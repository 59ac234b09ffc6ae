"""The commands, the stages that they are made of, and the planning that precedes them."""
