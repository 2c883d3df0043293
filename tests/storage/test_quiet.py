import threading
import warnings

from gatewright.storage.quiet import ignoring


def test_overlapping_threads_show_nothing_and_leave_the_filters_as_they_were(recwarn):
    before = list(warnings.filters)
    has_entered, may_go_on = threading.Event(), threading.Event()

    def enter_second_and_leave_last():
        with ignoring():
            has_entered.set()
            may_go_on.wait()
            warnings.warn("hidden", stacklevel=1)

    other = threading.Thread(target=enter_second_and_leave_last)
    with ignoring():
        other.start()
        has_entered.wait(0.2)
    may_go_on.set()
    other.join()
    assert not recwarn.list
    assert warnings.filters == before
