"""The rules that hold for any kind of job, on made-up reports and with no plan."""

import pytest

from stageward.spec.job import Timeouts
from stageward_coordinator.records import Incident
from stageward_coordinator.watchdog import deadlines
from stageward_coordinator.watchdog.diagnosis import links
from stageward_coordinator.watchdog.diagnosis.job_view import JobView
from stageward_coordinator.watchdog.diagnosis.verdicts import Diagnosis, diagnose, slow_work
from stageward_proto import control_pb2 as pb
from stageward_proto.phases import Phase
from tests.support.reports import rank, views

SENDING, RECEIVING = ("default compute compute", "send a_send"), ("recv a_receive",)


def diagnosis_of(*ranks, output_still_s=float("inf")):
    job = JobView(views(ranks), Timeouts())
    job.output_still_s = output_still_s
    return diagnose(job)


def culprit(*ranks, **more):
    diagnosis = diagnosis_of(*ranks, **more)
    return diagnosis and (diagnosis.incident.kind, diagnosis.incident.rank)


def test_every_phase_has_a_deadline():
    assert deadlines.WORK_LIMITS.keys() == set(Phase)


def test_a_rank_that_never_comes_to_a_collective_is_blamed_and_those_that_wait_in_it_are_not():
    wait = pb.CollectiveWait(group="all", purpose="all_reduce", number=7, age_s=999)
    waiting = rank(age_s=999, waiting_in=wait, joined={"all": 7})
    assert culprit(waiting, rank(age_s=119, joined={"all": 6}), waiting) is None
    incident = diagnosis_of(waiting, rank(age_s=121, joined={"all": 6}), waiting).incident
    assert (incident.kind, incident.rank) == ("stuck_compute", 1)
    assert [(wait.rank, wait.op, wait.on_rank) for wait in incident.waits] == [
        (0, "all_reduce", 1),
        (2, "all_reduce", 1),
    ]


def test_the_surest_evidence_comes_first():
    raised, dead, overdue = rank(failure=pb.Failure()), rank(exit_code=-9), rank(age_s=999)
    assert culprit(overdue, dead, raised) == ("workload_error", 2)
    assert culprit(overdue, dead) == ("rank_died", 1)


def test_a_suspended_rank_is_held_to_frozen_s_and_to_no_other_limit():
    def after(seconds, **timeouts):
        suspended = rank("default compute", silent_s=seconds)
        suspended[0].stopped_s = seconds
        job = JobView(views([suspended, rank(*RECEIVING, age_s=seconds)]), Timeouts(**timeouts))
        job.stalled_s = seconds
        return (diagnosis := diagnose(job)) and diagnosis.incident.kind

    assert (after(1.4), after(1.6)) == (None, "rank_frozen")
    assert (after(599, frozen_s=600), after(601, frozen_s=600)) == (None, "rank_frozen")


def test_slow_work_is_told_long_before_its_limit():
    def slow(age_s):
        return [incident.rank for incident in slow_work(JobView(views([rank(), rank(age_s=age_s)]), Timeouts()))]

    assert (slow(2.9), slow(3.1)) == ([], [1])


@pytest.mark.parametrize("report", [{"result": None}, {"phase": "evaluating"}, {"phase": "saving a checkpoint"}])
def test_the_first_step_evaluation_and_saving_have_limits_of_their_own(report):
    assert culprit(rank(age_s=599, **report), rank(*RECEIVING, age_s=599)) is None
    assert culprit(rank(age_s=601, **report), rank(*RECEIVING, age_s=601)) == ("stuck_compute", 0)


def test_a_stall_while_connecting_names_the_link():
    wait = pb.CollectiveWait(
        group="link", purpose="connecting the link from rank 0 to rank 1", members=[0, 1], number=1
    )

    def connecting(age_s):
        wait.age_s = age_s
        return rank(age_s=age_s, phase="connecting", waiting_in=wait, joined={"link": 1})

    assert culprit(connecting(599), connecting(599)) is None
    assert (
        "connecting the link from rank 0 to rank 1"
        in diagnosis_of(connecting(601), connecting(601)).incident.explanation
    )


def test_a_node_is_lost_only_if_nothing_shows_progress():
    silent = rank(*SENDING, node_silent_s=11)
    assert culprit(silent, rank(*RECEIVING, age_s=11)) == ("node_lost", 0)
    assert culprit(silent, rank(*RECEIVING, age_s=0.1)) is None
    assert culprit(silent, rank("default 1F0", age_s=30)) is None
    assert culprit(silent, silent, output_still_s=0.2) is None
    assert culprit(rank(*SENDING, node_silent_s=9), rank(*RECEIVING, age_s=9, link_error="reset")) is None


def test_a_report_from_the_last_attempt_is_ignored():
    failure = pb.Failure(summary="late")
    assert culprit(rank(failure=failure, attempt=1), rank()) is None
    assert culprit(rank(failure=failure), rank()) == ("workload_error", 0)


def test_a_rank_that_idled_while_the_job_waited_for_a_spare_is_not_overdue():
    assert culprit(rank(age_s=9999, phase="idle", attempt=1, kind=pb.Order.QUIESCE, done=True), rank()) is None


def test_a_member_that_has_just_finished_the_job_does_not_make_its_peers_last_report_a_hang():
    def waiting(age_s):
        wait = pb.CollectiveWait(group="all", purpose="the commit", number=7, age_s=age_s)
        return rank(age_s=age_s, phase="committing", waiting_in=wait, joined={"all": 7})

    finished = {"phase": "idle", "done": True, "joined": {"all": 9}}
    assert culprit(waiting(2), rank(age_s=0.01, **finished)) is None
    assert culprit(waiting(4), rank(age_s=2, **finished)) == ("stuck_transfer", 0)


@pytest.mark.parametrize(("refused", "silent_s", "is_lost"), [(True, 1.1, True), (True, 0.5, False), (False, 9, False)])
def test_a_node_whose_connections_have_closed_is_lost_at_once(refused, silent_s, is_lost):
    job = JobView(views([rank(node_silent_s=silent_s, detached=True), rank(*RECEIVING, age_s=silent_s)]), Timeouts())
    job.links = {("n1", "n0"): pb.PeerState(refused=refused, up=not refused)}
    assert bool(diagnose(job)) == is_lost


@pytest.mark.parametrize("trace", ["TCP is resending", "a probe saw it"])
@pytest.mark.parametrize(("waited_s", "is_blamed"), [(2, False), (30, True)])
def test_an_outage_excuses_a_transfer_but_not_for_ever(trace, waited_s, is_blamed):
    sender = rank(*SENDING, age_s=waited_s, resending=trace == "TCP is resending")
    job = JobView(views([sender, rank(*RECEIVING, age_s=waited_s)]), Timeouts())
    job.links = {("n0", "n1"): pb.PeerState(up=True, for_s=1, outage_s=2 * (trace == "a probe saw it"))}
    stuck = Diagnosis(Incident(kind="stuck_transfer", finding="", stalled_s=waited_s), ends=(0, 1))
    assert bool(links.review(job, stuck).diagnosis) == is_blamed


def test_a_rank_whose_predecessor_will_not_end_is_not_blamed_but_its_node_is():
    def waiting(seconds):
        observed = rank(silent_s=seconds, attempt=0)
        observed[0].obstacle = pb.ProcessState.PREDECESSOR
        return observed

    assert culprit(waiting(59), rank(done=True)) is None
    assert diagnosis_of(waiting(61), rank(done=True)).bad_node.name == "n0"


def test_a_standstill_that_no_rule_explains_is_an_incident_all_the_same():
    job = JobView(views([rank(*RECEIVING, age_s=19), rank(*RECEIVING, age_s=19)]), Timeouts())
    job.stalled_s = 19
    assert diagnose(job) is None
    job.stalled_s = 21
    assert (diagnose(job).incident.kind, diagnose(job).culprits) == ("unexplained_stall", (0, 1))


def test_a_replacements_first_step_gets_only_what_the_jobs_first_has_shown():
    job = JobView(views([rank("default compute", age_s=140, result=None)]), Timeouts())
    assert diagnose(job) is None
    job.warm_up_s = 10
    assert diagnose(job).incident.kind == "stuck_compute"
