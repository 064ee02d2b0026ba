import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from completiond.engines.embedded.scheduling import inbox
from completiond.engines.embedded.scheduling.scheduler import Scheduler, Sequence, Status


def generation(ids, new=2):
    return Sequence(list(ids), len(ids) + new - 1, len(ids), None, None)


def scoring(ids, start=1):
    return Sequence(list(ids), len(ids), start, None, "score")


def scheduler_with(sequences, memory=100_000, batch=8, prefill=32):
    scheduler = Scheduler(memory, batch, prefill)
    for sequence in sequences:
        scheduler.add(sequence)
    return scheduler


def record(scheduler, chunk):
    sequence = chunk.sequence
    samples = chunk.end == len(sequence.ids) and sequence.task != "score"
    scheduler.record(chunk, sequence.ids[0] if samples else None)


def step(scheduler):
    """Its chunks, as (first token, start, end)."""
    batch = scheduler.schedule()
    for chunk in batch:
        record(scheduler, chunk)
    return [(sequence.ids[0], start, end) for sequence, start, end in batch]


def steps(scheduler, until=None):
    done = []
    while not (until.status is Status.FINISHED if until else scheduler.idle):
        done.append(step(scheduler))
        assert done[-1]
        assert len(done) < 50_000
    return done


def tokens(*done):
    return sum(end - start for chunks in done for _, start, end in chunks)


def test_a_prompt_decodes_while_a_longer_one_is_prefilled_in_chunks():
    assert steps(scheduler_with([generation([1] * 80), generation([2] * 10)])) == [
        [(1, 0, 22), (2, 0, 10)],
        [(2, 10, 11), (1, 22, 54)],
        [(1, 54, 80)],
        [(1, 80, 81)],
    ]


def test_equal_prompts_wait_for_one_prefill():
    assert tokens(*steps(scheduler_with([generation([1] * 60, 1) for _ in range(4)]))) == 60 + 3


def test_an_aborted_sequence_releases_those_that_wait_for_its_prefix():
    leader = generation([1] * 60, 1)
    scheduler = scheduler_with([leader, generation([1] * 60, 1)])
    assert step(scheduler) == [(1, 0, 32)]
    leader.aborted = True
    assert steps(scheduler) == [[(1, 32, 60)]]


def test_memory_and_max_num_seqs_bound_a_batch():
    for limit, largest in (({"memory": 25}, 2), ({"batch": 3}, 3)):
        scheduler = scheduler_with([generation([n] * 9) for n in range(6)], **limit)
        assert max(map(len, steps(scheduler))) == largest


def test_a_sequence_holds_memory_for_the_tokens_that_exist():
    streams = [generation([n] * 4, 996) for n in range(60)]
    assert len(step(scheduler_with(streams, memory=1000, batch=64, prefill=512))) == 60


@pytest.mark.parametrize(
    ("streams", "memory", "batch"),
    [(6, 512, 64), (6, 1500, 64), (60, 1500, 64), (8, 100_000, 8), (80, 100_000, 8)],
)
def test_small_requests_pass_long_streams_which_still_finish(streams, memory, batch):
    long = [generation([n] * 4, 400) for n in range(streams)]
    scheduler, done = scheduler_with(long, memory, batch), []
    for number in range(10):
        done += [step(scheduler) for _ in range(30 * max(1, streams // batch))]
        scheduler.add(small := generation([1000 + number] * 4, 4))
        taken = steps(scheduler, until=small)
        assert len(taken) == 4
        done += taken
    done += steps(scheduler)
    assert all(len(sequence.ids) == sequence.max_length for sequence in long)
    assert tokens(*done) < (3 if memory < 100_000 else 1.04) * streams * 404


def test_a_sequence_that_a_small_one_preempts_recomputes_only_what_was_evicted():
    scheduler = scheduler_with([generation([n] * 490, 11) for n in (1, 2)], 1000, prefill=1000)
    done = [step(scheduler) for _ in range(8)]
    scheduler.add(generation([3] * 4, 1))
    done += steps(scheduler)
    assert done[8] == [(1, 497, 498), (3, 0, 4)]
    assert tokens(*done) <= 1000 + 4 + 4


@pytest.mark.parametrize("limit", [{"memory": 300}, {"batch": 2}, {}])
def test_endless_small_requests_starve_nobody(limit):
    large = [generation([1] * 200, 90), scoring([2] * 290), generation([3] * 4, 280)]
    scheduler, small = scheduler_with(large, **limit), []
    for number in range(10_000):
        small = [sequence for sequence in small if sequence.status is not Status.FINISHED]
        while len(small) < 6:
            small.append(generation([10 + number] * 2, 3))
            scheduler.add(small[-1])
        step(scheduler)
        if all(sequence.status is Status.FINISHED for sequence in large):
            return
    pytest.fail("A large sequence never finished.")


@pytest.mark.parametrize(("prompts", "length"), [(56, 30), (56, 1000), (560, 100), (1, 80_000)])
def test_a_small_request_beside_a_scoring_batch_waits_for_one_full_step(prompts, length):
    batch = [scoring([n] * length) for n in range(prompts)]
    scheduler = scheduler_with(batch, batch=64, prefill=512)
    assert tokens(step(scheduler)) == 512
    for small, most in ((generation([-1] * 4, 4), 7), (scoring([-2] * 4), 512)):
        scheduler.add(small)
        assert tokens(*steps(scheduler, until=small)) <= most
    scheduler.add(small := generation([-3] * 4, 16))
    assert tokens(*steps(scheduler, until=small)) <= 512 + 19


def test_scoring_alone_fills_every_step():
    batch = [scoring([n] * (3 + n * 37 % 300)) for n in range(56)]
    *full, _ = steps(scheduler_with(batch, batch=64, prefill=512))
    assert min(map(tokens, full)) >= 512


SHAPES = st.tuples(st.integers(0, 2), st.integers(0, 40), st.integers(1, 20), st.integers(0, 40))


@given(st.lists(SHAPES, max_size=12), st.randoms())
def test_slots_rows_and_counts_stay_right_through_preemptions(shapes, draws):
    sequences = []
    for number, (first, shared, own, new) in enumerate(shapes):
        ids = [first] * shared + [9 + number] * own
        sequences.append(generation(ids, new) if new % 2 else scoring(ids, 1 + new % len(ids)))
    wanted = {s: list(range(s.next_row, s.max_length + 1)) for s in sequences}
    rows, computed = {s: [] for s in sequences}, {s: set() for s in sequences}
    scheduler, contents, coming = Scheduler(100, 3, 32), {}, list(sequences)
    while coming or not scheduler.idle:
        while coming and (scheduler.idle or draws.random() < 0.5):
            scheduler.add(coming.pop())
        batch = scheduler.schedule()
        assert batch
        for sequence, start, end in batch:
            contents |= {sequence.slots[at]: sequence.ids[: at + 1] for at in range(start, end)}
        for chunk in batch:
            sequence, start, end = chunk
            assert all(contents[sequence.slots[at]] == sequence.ids[: at + 1] for at in range(end))
            rows[sequence] += range(max(start + 1, sequence.next_row), end + 1)
            computed[sequence] |= set(range(start, end))
            assert sequence.cached == min(computed[sequence])
            record(scheduler, chunk)
    assert rows == wanted
    scheduler.add(generation([-1] * 100, 1))  # It needs every slot, so none may have leaked.
    assert tokens(*steps(scheduler)) == 100


def step_with(box, scheduler, sizes, now, later=0):
    """How many sequences the next step gets, when `later` of them come a moment after the rest."""
    for _ in range(now):
        box.put(generation([1], 1))
    for _ in range(later):
        threading.Timer(0.05, box.put, [generation([1], 1)]).start()
    assert box.hand_over(scheduler, sizes[-1])
    sizes.append(len(step(scheduler)))
    return sizes[-1]


def test_an_idle_engine_waits_for_the_clients_that_it_expects_and_no_others(monkeypatch):
    box, scheduler, sizes = inbox.Inbox(), Scheduler(100, 8, 32), [0]
    assert [step_with(box, scheduler, sizes, 3) for _ in range(2)] == [3, 3]
    with monkeypatch.context() as patch:
        patch.setattr(inbox, "_PAUSE_PER_STEP", 1e12)
        patch.setattr(inbox, "_LONGEST_PAUSE", 20)
        assert step_with(box, scheduler, sizes, 1, later=2) == 3
    assert [step_with(box, scheduler, sizes, 1) for _ in range(2)] == [1, 1]
    monkeypatch.setattr(inbox, "_PAUSE_PER_STEP", 1e12)
    monkeypatch.setattr(inbox, "_LONGEST_PAUSE", 20)
    assert step_with(box, scheduler, sizes, 1, later=1) == 1


def test_the_shortest_pause_still_ends():
    box, scheduler, done = inbox.Inbox(), Scheduler(100, 8, 32), []

    def work():
        for _ in range(20_000):
            box.put(lambda: done.append(None))
            box.hand_over(scheduler, 0)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(60)
    assert len(done) == 20_000
