from rlhf_core.runtime.timing import PhaseClock


def test_each_phase_and_activity_gets_its_own_time():
    clock = PhaseClock()
    moments = [
        (0, "phase", "loading"),
        (2, "phase", "training"),
        (3, "activity", "sampling"),
        (4, "warning", None),
        (7, "activity", "learning"),
        (9, "advance", None),
        (10, "activity", "sampling"),
        (15, "advance", None),
    ]
    for time, kind, name in moments:
        clock({"time": time, "kind": kind, "name": name})
    assert str(clock) == "loading 2.0 s, training 13.0 s (sampling 9.0 s, learning 2.0 s)"
