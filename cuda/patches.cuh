// A window over images. Its sizes are macros, so that every division is by a constant. Those in
// WINDOW list one value per spatial axis. CHANNELS counts those of one group.
#define WINDOW                                                                         \
  constexpr int size[] = {SIZE}, kernel[] = {KERNEL}, stride[] = {STRIDE};             \
  constexpr int padding[] = {PADDING}, dilation[] = {DILATION}, places[] = {PLACES}
typedef COUNT Count;
#define LAST_TO_FIRST(axis) _Pragma("unroll") for (int axis = RANK - 1; axis >= 0; --axis)

// Splits a flat index into coordinates, and returns the sample.
DEVICE Count locate(Count index, const int (&lengths)[RANK], int (&at)[RANK]) {
  LAST_TO_FIRST(axis) {
    at[axis] = index % Count(lengths[axis]);
    index /= Count(lengths[axis]);
  }
  return index;
}
