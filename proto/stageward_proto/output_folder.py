"""The names within a job's output folder that both its ranks and the coordinator use."""

from pathlib import Path

PRIVATE = ".stageward"


def lock_file(output: Path, job: str) -> Path:
    """Return the file on which a shared lock shows that the job has not ended."""
    return output / PRIVATE / f"running-{job}"
