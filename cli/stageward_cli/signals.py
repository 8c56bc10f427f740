"""The signals that ask a command to save and stop."""

import signal


def stop_signals() -> list[signal.Signals]:
    """SIGHUP comes when a terminal closes. Under `nohup` it is ignored, and stays so."""
    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signals.append(signal.SIGHUP)
    return signals
