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

#ifdef STEPS
// Finds the element of the image that a patch's column shows. False if it is padding. STEPS lists
// the distances between samples, between channels, then along each spatial axis.
DEVICE bool find(Count sample, unsigned group, const int (&place)[RANK], unsigned column, Index& i) {
  WINDOW;
  constexpr Index steps[] = {STEPS};
  int tap[RANK];
  bool inside = locate(column / CHANNELS, kernel, tap) == 0;
  i = Index(sample) * steps[0] + (group * CHANNELS + column % CHANNELS) * steps[1];
  LAST_TO_FIRST(axis) {
    const int at = place[axis] * stride[axis] + tap[axis] * dilation[axis] - padding[axis];
    inside &= unsigned(at) < unsigned(size[axis]);
    i += Index(at) * steps[2 + axis];
  }
  return inside;
}
#endif
