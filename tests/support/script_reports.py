"""Made-up reports of a script's ranks."""

from stageward.spec.script_job import ScriptTimeouts
from stageward_coordinator.script.verdicts import diagnose_script
from stageward_coordinator.script.view import ScriptView
from stageward_proto import control_pb2 as pb
from tests.support import reports

Op = pb.CommOp
CLOSED = "RuntimeError: gloo: Connection closed by peer"


def collective(name="all_reduce", number=5, group="world", size=16, state=Op.PENDING, waited=True):
    return Op(name=name, number=number, group=group, bytes=size, state=state, waited=waited and state == Op.PENDING)


def done(number=4, group="world"):
    return collective(number=number, group=group, state=Op.DONE)


def transfer(kind, peer, number=1, waited=True):
    return Op(kind=kind, name="op", peer=peer, number=number, group="world", state=Op.PENDING, waited=waited)


def stack_in(function):
    frame = pb.StackFrame(file="train.py", line=1, function=function, is_users=True)
    return pb.RankStack(threads=[pb.ThreadStack(name="Main thread", frames=[frame], is_stalled=True)])


def rank(*ops, for_s=2.0, script=(), members=(), **more):
    waits = any(op.waited for op in ops) and "ended_s" not in dict(script)
    groups = {op.group: pb.CommGroup(title=op.group, members=dict(members).get(op.group)) for op in ops}
    usual = {"watched": True, "detailed": True, "waiting_s": for_s * waits, "working_s": for_s, "motionless_s": for_s}
    report = pb.ScriptReport(ops=ops, groups=groups, **usual | dict(script))
    return reports.rank(age_s=for_s, script=report, waiting_in=pb.CollectiveWait() if waits else None, **more)


def view(*ranks, **timeouts):
    return ScriptView(reports.views(ranks), ScriptTimeouts(**timeouts))


def verdict(*ranks, **timeouts):
    diagnosis = diagnose_script(view(*ranks, **timeouts))
    return diagnosis and (diagnosis.incident.kind, diagnosis.incident.rank)
