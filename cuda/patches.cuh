// A window over images. Its sizes are macros, which in WINDOW list one value per spatial axis, so
// that divisions by them are cheap. CHANNELS counts those of one group. The lengths of the image
// are arguments, IMAGE_PARAMETERS, so that new ones need no compilation; IMAGE lists their names.
#define WINDOW                                             \
  constexpr int kernel[] = {KERNEL}, stride[] = {STRIDE}; \
  constexpr int padding[] = {PADDING}, dilation[] = {DILATION}
typedef COUNT Count;

struct Image {
  int size[RANK], places[RANK];  // The lengths, and the positions that the window takes.
  Count steps[2 + RANK];         // Between samples, between channels, then along each axis.
};

#define LAST_TO_FIRST(axis) _Pragma("unroll") for (int axis = RANK - 1; axis >= 0; --axis)

// Splits a flat index into coordinates, and returns the sample.
DEVICE Count locate(Count index, const int (&lengths)[RANK], int (&at)[RANK]) {
  LAST_TO_FIRST(axis) {
    at[axis] = index % Count(lengths[axis]);
    index /= Count(lengths[axis]);
  }
  return index;
}

// Finds the element of the image that a patch's column shows. False if it is padding.
DEVICE bool find(const Image& image, Count sample, unsigned group, const int (&place)[RANK],
                 unsigned column, Count& i) {
  WINDOW;
  int tap[RANK];
  bool inside = locate(column / CHANNELS, kernel, tap) == 0;
  i = sample * image.steps[0] + (group * CHANNELS + column % CHANNELS) * image.steps[1];
  LAST_TO_FIRST(axis) {
    const int at = place[axis] * stride[axis] + tap[axis] * dilation[axis] - padding[axis];
    inside &= unsigned(at) < unsigned(image.size[axis]);
    i += Count(at) * image.steps[2 + axis];
  }
  return inside;
}
