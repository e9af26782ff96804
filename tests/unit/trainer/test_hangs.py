"""A hang is traced to a rank or a node only when the flight recorder, or a rank's silence, proves it."""

import pytest

from trainer.runtime import blame, recorder


def entry(group, number, state, name="all_reduce", sends=0):
    """An entry as torch's NCCL back end writes it. A state of `timed` stands for a completed kernel with its times."""
    done = state in ("completed", "timed")
    return {
        "pg_id": int(group),
        "process_group": [group, "undefined"],
        "profiling_name": f"nccl:{name}",
        "collective_seq_id": number,
        "p2p_seq_id": sends,
        "is_p2p": bool(sends),
        "state": "completed" if done else state,
        "retired": done,
        "time_discovered_started_ns": int(state in ("started", "timed")),
        "time_discovered_completed_ns": int(done),
    }


def batch(number, state):
    """What `batch_isend_irecv` leaves: its parts stay scheduled for ever, and only the batch has a state."""
    return [entry("3", 0, "scheduled", "send 0->1", number), entry("3", 0, state, "coalesced", number)]


DONE, QUEUED = entry("0", 1, "completed"), entry("0", 2, "scheduled")
TIMED, STARTED = entry("0", 1, "timed"), entry("0", 2, "started")
PAIR_QUEUED = entry("1", 7, "scheduled", "_reduce_scatter_base")
# Ranks 0 and 1 are on node a, and ranks 2 and 3 on node b. None is a rank that does not answer.
CASES = {
    "one rank has not joined": ([[DONE, QUEUED], [DONE, QUEUED], [DONE], [DONE, QUEUED]], 2, "b"),
    "all have joined": ([[DONE, QUEUED]] * 4, None, ""),
    "all have finished": ([[DONE]] * 4, None, ""),
    "the recorder is off": ([[]] * 4, None, ""),
    "a waiting rank holds up the rest": ([[DONE, QUEUED], [DONE, QUEUED], [DONE, PAIR_QUEUED], [DONE]], 3, "b"),
    "a pair's collective is stuck": ([[DONE, QUEUED], [DONE], [DONE, PAIR_QUEUED], [DONE, PAIR_QUEUED]], None, ""),
    "two of one node have not joined": ([[DONE, QUEUED], [DONE, QUEUED], [DONE], [DONE]], None, "b"),
    "two of different nodes have not joined": ([[DONE, QUEUED], [DONE], [DONE], [DONE, QUEUED]], None, ""),
    "the last stage waits for the first": (
        [[DONE, *batch(1, "completed")], [PAIR_QUEUED], batch(2, "scheduled"), batch(2, "scheduled")],
        0,
        "a",
    ),
    "one GPU has not reached its kernel": ([[TIMED, STARTED]] * 3 + [[TIMED, QUEUED]], 3, "b"),
    "a node is silent": ([[DONE, QUEUED], [DONE, QUEUED], None, None], None, "b"),
    "ranks of two nodes are silent": ([[DONE, QUEUED], None, None, [DONE, QUEUED]], None, ""),
}


@pytest.mark.parametrize(("records", "rank", "node"), CASES.values(), ids=CASES)
def test_nccls_records_name_a_rank_or_a_node_only_where_they_prove_it(records, rank, node):
    nodes, reports = "aabb", {}
    for own, entries in enumerate(records):
        if entries is not None:
            groups = {"0": [0, 1, 2, 3], "1": [own & 2, own | 1], "3": [own & 1, own | 2]}
            dump = {"entries": [each | {"time_created_ns": time} for time, each in enumerate(entries)]}
            operation = recorder.waiting_in([dump], groups)
            reports[own] = blame.RankReport(nodes[own], "train", operation)
    verdict = blame.judge(reports, 4, nodes)
    assert (verdict.rank, verdict.node) == (rank, node)
    assert (blame.NOBODY in verdict.text) == (not node)


def test_a_rank_that_could_not_read_its_recorder_is_not_blamed_for_having_no_record():
    operation = recorder.Operation("nccl:all_reduce", "0", (0, 1), 2, False)
    verdict = blame.judge(
        {0: blame.RankReport("a", "train", operation), 1: blame.RankReport("b", "train", recorded=False)}, 2
    )
    assert (verdict.rank, verdict.node) == (None, "")
    assert "the flight recorder of rank 1 could not be read" in verdict.text
