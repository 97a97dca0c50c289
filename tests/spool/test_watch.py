from mlm_pretrain.spool.watch import pair_no_moves


def test_watchdog_still_has_the_delay_that_we_turn_off():
    """If not, the workaround is either no longer needed or no longer works: see benchmarks/data_speed.py."""
    assert pair_no_moves()
