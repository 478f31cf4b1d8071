"""Finding the user's loop in the bytecode of any version of Python."""

import contextlib

from plait.jit.loops import running_loop


def in_a_loop():
    """Whether `running_loop` finds a loop in the caller. The test runner's do not count."""
    return running_loop() is not None


def test_code_after_a_handler_is_in_no_loop():
    with contextlib.nullcontext():
        assert not in_a_loop()
    assert not in_a_loop()
    try:
        int("1")
    except ValueError:
        int("2")
    assert not in_a_loop()


def test_a_loop_is_found_among_handlers():
    with contextlib.nullcontext():
        for _ in range(2):
            assert in_a_loop()
    count = 0
    while count < 2:
        try:
            count += in_a_loop() or 3
        except ValueError:
            continue
    assert count == 2
