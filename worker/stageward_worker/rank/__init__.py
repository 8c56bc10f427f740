"""A rank: the process that holds some stages of the model and runs its list of the plan."""
