"""However a generated reduction's threads divide the work, the kernel's assumptions hold."""

from hypothesis import given, settings
from hypothesis import strategies as st

from renomlike.cuda.lowering.threads import MOST_TILES, Load, divide

COUNTS = st.floats(0, 24).map(lambda power: round(2**power))
LOADS = st.builds(
    Load,
    slots=COUNTS,
    side_by_side=COUNTS,
    trips=COUNTS,
    passes=st.integers(1, 3),
    work=st.integers(1, 2000),
    streamed=st.sampled_from([0, 1, 2, 4, 12, 16, 72]),
    footprint=st.sampled_from([0, 1 << 20, 1 << 30]),
)


@settings(max_examples=500)
@given(LOADS, st.sampled_from([2, 132]))
def test_a_geometry_covers_its_rows(load, processors):
    load = load._replace(footprint=load.footprint if load.streamed else 0)
    across, members, threads, tiles, shares = divide(load, processors)
    assert all(n.bit_count() == 1 for n in (across, members, threads))
    assert across <= 32 and across * members <= threads <= 512
    assert 0 <= tiles * (threads // members) - load.slots < threads // members
    if load.passes == 1 and tiles <= MOST_TILES:
        assert load.trips < 2 * 256 * members * shares  # Long runs of additions would lose digits.
    else:
        assert shares == 1
