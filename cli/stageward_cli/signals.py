"""The signals that ask a command to save and stop."""

import signal


def stop_signals() -> list[signal.Signals]:
    """Return the signals to handle. SIGHUP, which comes when a terminal closes, is left out under `nohup`."""
    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signals.append(signal.SIGHUP)
    return signals
