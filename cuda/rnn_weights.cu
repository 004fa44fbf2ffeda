// Moves the weights of one layer and direction to or from cuDNN's weight space.
//
// Ours are (inputs, gates * units) matrices of type W. cuDNN's, of type S, are one (units, inputs)
// matrix per gate, padded here with zeros. `offsets` has a row each for the input matrices, the
// recurrent matrices, the input biases and the recurrent biases, with a column per gate. The inputs
// come in `parts` runs of `width`, each padded on its own: a bidirectional layer gives two.
// `b` has `bias_rows` rows: none, the input biases, or those and the recurrent biases.
//
// Blocks are 32 x 8 threads and move a tile of 32 x 32. The grid is (units, inputs, 2 * gates).

#define WEIGHT_PARAMETERS                                                                     \
  S *__restrict__ space, const long long *__restrict__ offsets, W *__restrict__ w,            \
      W *__restrict__ wr, W *__restrict__ b, const long long units, const long long padded,   \
      const long long parts, const long long width, const long long padded_width, \
      const long long bias_rows

template <bool packing>
DEVICE void move(WEIGHT_PARAMETERS) {
  __shared__ T tile[32][33];
  const int gates = gridDim.z / 2, gate = blockIdx.z % gates;
  const bool recurrent = blockIdx.z >= gates;
  const int run = recurrent ? units : width, padded_run = recurrent ? padded : padded_width;
  const int inputs = recurrent ? padded : parts * padded_width;
  const int first_unit = blockIdx.x * 32, first_input = blockIdx.y * 32;
  if (first_input >= inputs) return;
  W* ours = (recurrent ? wr : w) + gate * units;
  S* theirs = space + offsets[blockIdx.z];

  const int unit = first_unit + threadIdx.x;
  if (blockIdx.y == 0 && threadIdx.y == 0 && unit < padded) {
    S* bias = space + offsets[gridDim.z + blockIdx.z] + unit;
    const bool real = recurrent < bias_rows && unit < units;
    if (packing) *bias = S(real ? T(b[blockIdx.z * units + unit]) : T(0));
    if (!packing && real) b[blockIdx.z * units + unit] = W(T(*bias));
  }

#pragma unroll
  for (int side = 0; side < 2; ++side) {
    if (side == 1) __syncthreads();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const int j = threadIdx.y + 8 * k;
      if (packing == (side == 0)) {  // Our side, where units are neighbours.
        const int input = first_input + j, within = input % padded_run;
        const bool real = unit < units && input < inputs && within < run;
        const long long at = (input / padded_run * run + within) * (gates * units) + unit;
        if (packing) tile[j][threadIdx.x] = real ? T(ours[at]) : T(0);
        if (!packing && real) ours[at] = W(tile[j][threadIdx.x]);
      } else if (first_unit + j < padded && first_input + threadIdx.x < inputs) {
        const long long at = (long long)(first_unit + j) * inputs + first_input + threadIdx.x;
        if (packing) theirs[at] = S(tile[threadIdx.x][j]);
        if (!packing) tile[threadIdx.x][j] = T(theirs[at]);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(256) pack(WEIGHT_PARAMETERS) {
  move<true>(space, offsets, w, wr, b, units, padded, parts, width, padded_width, bias_rows);
}

extern "C" __global__ void __launch_bounds__(256) unpack(WEIGHT_PARAMETERS) {
  move<false>(space, offsets, w, wr, b, units, padded, parts, width, padded_width, bias_rows);
}
