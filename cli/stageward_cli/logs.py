"""Sets up the logs of the coordinator and the agent themselves, as opposed to what a job's ranks print."""

import json
import logging
from datetime import UTC, datetime


class _JsonFormatter(logging.Formatter):
    """Writes each record as one line of JSON, with its job and its node as fields if it has them."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": super().format(record),
        }
        return json.dumps(line | {key: getattr(record, key) for key in ("job", "node") if hasattr(record, key)})


def log_to_stderr(*, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if as_json else logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for package in ("stageward_cli", "stageward_coordinator", "stageward_worker"):
        logging.getLogger(package).setLevel(logging.INFO)
