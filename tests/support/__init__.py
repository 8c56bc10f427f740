"""What the tests share: workloads, a one-process reference, and ways to run jobs, daemons and ranks."""
