"""The inputs and outputs of the planner. Field names are the stored JSON format."""
