"""`stageward drill`: seeded faults in real jobs, and how well Stageward dealt with them."""
