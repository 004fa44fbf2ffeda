// Like checked_index, for labels and ids: they never count from the end, and may be held as floats.
template <class Stored>
DEVICE long long checked_id(Stored given, long long size, long long* fault) {
  const long long id = (long long)given;
  if (id >= 0 && id < size && given == id) return id;
  fault[0] = 1;
  fault[1] = id;
  fault[2] = size;
  return 0;
}
