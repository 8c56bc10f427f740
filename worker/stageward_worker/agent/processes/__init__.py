"""Starting, observing and ending the processes of ranks, whatever kind of job they belong to."""
