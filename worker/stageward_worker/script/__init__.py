"""What runs on a node for a plain script: the `server` that starts its ranks, and the `watcher` and the `keeping` of
state inside each of them.

The folder `site` is put on a rank's `PYTHONPATH`, so that Python loads the watcher before the script. Nothing here
imports torch before the script does, except a server that has been told to.
"""
