// Keeps the device busy while the host queues work, so that timings leave out launch overhead.
extern "C" __global__ void delay(const long long cycles) {
  const long long start = clock64();
  while (clock64() - start < cycles) {
  }
}
