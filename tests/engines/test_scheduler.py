import threading

from hypothesis import given
from hypothesis import strategies as st

from completiond.engines.embedded import inbox
from completiond.engines.embedded.scheduler import Scheduler, Sequence


def scheduler_with(*prompts, memory=10_000, sequences=8, new=2):
    scheduler = Scheduler(memory, sequences, prefill_tokens=32)
    scheduler.waiting += [Sequence(list(ids), len(ids) + new - 1, len(ids)) for ids in prompts]
    return scheduler


def advance(sequence, end):
    sequence.computed = end
    if not sequence.remaining:
        sequence.ids.append(0)
        sequence.ended = len(sequence.ids) > sequence.capacity


def steps(scheduler):
    """Run to the end. Each step is a list of (first token, start, end)."""
    done = []
    while chunks := scheduler.schedule():
        done.append([(sequence.ids[0], start, end) for sequence, start, end in chunks])
        for sequence, _, end in chunks:
            advance(sequence, end)
    return done


def test_a_short_prompt_decodes_while_a_long_one_is_prefilled_in_chunks():
    assert steps(scheduler_with([1] * 80, [2] * 4)) == [
        [(1, 0, 32)],
        [(2, 0, 4), (1, 32, 60)],
        [(2, 4, 5), (1, 60, 80)],
        [(1, 80, 81)],
    ]


def test_twins_wait_for_one_prefill():
    done = steps(scheduler_with(*[[1] * 60] * 4, new=1))
    assert sum(end - start for step in done for _, start, end in step) == 60 + 3


def test_memory_and_places_bound_what_runs():
    prompts = [[number] * 9 for number in range(6)]
    assert max(map(len, steps(scheduler_with(*prompts, memory=25)))) == 2
    assert max(map(len, steps(scheduler_with(*prompts, sequences=3)))) == 3


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 40), st.integers(1, 20)), max_size=12))
def test_a_slot_always_holds_the_prefix_that_its_readers_expect(shapes):
    prompts = [[first] * shared + [9 + n] * own for n, (first, shared, own) in enumerate(shapes)]
    scheduler, contents = scheduler_with(*prompts, memory=100, sequences=3, new=3), {}
    sequences = list(scheduler.waiting)
    while chunks := scheduler.schedule():
        for sequence, start, end in chunks:
            contents |= {sequence.slots[at]: sequence.ids[: at + 1] for at in range(start, end)}
        for sequence, _, end in chunks:
            assert all(contents[sequence.slots[at]] == sequence.ids[: at + 1] for at in range(end))
            advance(sequence, end)
    assert all(sequence.ended for sequence in sequences)


def test_a_cancelled_twin_releases_those_that_wait_for_it():
    scheduler = scheduler_with([1] * 60, [1] * 60, new=1)
    ((leader, _, end),) = scheduler.schedule()
    leader.computed, leader.ended = end, True
    assert steps(scheduler) == [[(1, 32, 60)]]


def step_with(box, scheduler, now, later=0):
    """How many sequences the next step gets, when `later` of them come a moment after the rest."""
    for _ in range(now):
        box.put(Sequence([1], 1, 1))
    timers = [threading.Timer(0.05, box.put, [Sequence([1], 1, 1)]) for _ in range(later)]
    for timer in timers:
        timer.start()
    assert box.hand_over(scheduler)
    chunks = scheduler.schedule()
    for chunk in chunks:
        chunk.sequence.ended = True
    return len(chunks)


def test_an_idle_engine_waits_for_the_clients_that_it_expects_and_no_others(monkeypatch):
    box, scheduler = inbox.Inbox(), Scheduler(100, 8, 32)
    assert [step_with(box, scheduler, 3) for _ in range(2)] == [3, 3]
    with monkeypatch.context() as patch:
        patch.setattr(inbox, "_PAUSE_PER_STEP", 1e12)
        patch.setattr(inbox, "_LONGEST_PAUSE", 20)
        assert step_with(box, scheduler, 1, later=2) == 3
    assert [step_with(box, scheduler, 1) for _ in range(2)] == [1, 1]
    monkeypatch.setattr(inbox, "_PAUSE_PER_STEP", 1e12)
    monkeypatch.setattr(inbox, "_LONGEST_PAUSE", 20)
    assert step_with(box, scheduler, 1, later=1) == 1
