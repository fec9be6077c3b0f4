// Appends to a log the 16-byte chunks of some memory that differ from a shadow copy, and brings
// that up to date. The grid strides, a chunk a thread. With no chunks it only marks a step's start.

namespace stepgraph {

struct Change {
  int snapshot;
  int chunk;
  unsigned words[4];
};

struct SnapshotArguments {
  const char* memory;
  char* shadow;
  Change* log;
  unsigned long long* used;  // it goes on past `capacity`, which tells that changes were lost
  int capacity;
  int chunks;
  int snapshot;  // 0 clears the shadow and the log. A memset would be taken for the program's
};

template <class Config>
__global__ void profiler_snapshot(const __grid_constant__ SnapshotArguments args) {
  const uint4* const memory = reinterpret_cast<const uint4*>(args.memory);
  uint4* const shadow = reinterpret_cast<uint4*>(args.shadow);
  const int step = gridDim.x * blockDim.x;
  for (int chunk = blockIdx.x * blockDim.x + threadIdx.x; chunk < args.chunks; chunk += step) {
    if (args.snapshot == 0) {
      shadow[chunk] = make_uint4(0, 0, 0, 0);
      if (chunk == 0) *args.used = 0;
      continue;
    }
    // Streaming loads, so that a large table displaces little of the program's data from L2.
    const uint4 now = __ldcs(memory + chunk), old = __ldcs(shadow + chunk);
    if (now.x == old.x && now.y == old.y && now.z == old.z && now.w == old.w) continue;
    shadow[chunk] = now;
    const unsigned long long place = atomicAdd(args.used, 1ull);
    if (place >= static_cast<unsigned long long>(args.capacity)) continue;
    args.log[place] = Change{args.snapshot, chunk, {now.x, now.y, now.z, now.w}};
  }
}

}  // namespace stepgraph
