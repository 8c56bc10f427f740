"""Loading what a job trains."""
