// Copies sequence lengths of type STORED as int, reporting any outside 0 to `most`.
extern "C" __global__ void check_lengths(const STORED* given, int* lengths, const long long count,
                                         const long long most, long long* fault) {
  const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const long long length = (long long)T(given[i]);
  lengths[i] = int(checked_index(length, length < 0 ? 0 : most + 1, fault));
}
