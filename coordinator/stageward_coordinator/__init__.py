"""The coordinator: the service that places jobs, watches them and decides how they recover.

It is never on the path of a training step, and imports no torch. From the top down:

    service, rest, dashboard      the process, and what people talk to
    cluster                       all that the leader knows, and which kind each job is of
    pipeline, script              the two kinds of job
    watchdog                      the life of a job of any kind: placement, diagnosis, restarts and alerts
    store, records, submission    where things are kept, and in what form
    storage, tokens               calls to shared storage that may hang, and who may do what
"""
