"""The agent's connection to the coordinator: the stream, when to send a heartbeat, unsent log lines, uploaded code."""
