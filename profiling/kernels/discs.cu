// Soft discs in a periodic square of side 2^32. All is in integers, so the order of a sum does not matter.
constexpr int cell_bits = 6, radius = 3 << 24, skin = 1 << 24, max_neighbours = 32;

__device__ int thread() { return blockIdx.x * blockDim.x + threadIdx.x; }

__device__ bool within(uint2 a, uint2 b, long long reach) {
  const long long dx = int(a.x - b.x), dy = int(a.y - b.y);
  return (unsigned long long)(dx * dx) + dy * dy < reach * reach;
}

__device__ void repel(uint2 a, uint2 b, int2& velocity) {
  if (!within(a, b, radius)) return;
  velocity.x += int(a.x - b.x) / 8192, velocity.y += int(a.y - b.y) / 8192;
}

__device__ unsigned cell_of(uint2 p, int dx, int dy) {
  constexpr unsigned shift = 32 - cell_bits, mask = (1 << cell_bits) - 1;
  return ((p.y >> shift) + dy & mask) << cell_bits | ((p.x >> shift) + dx & mask);
}

extern "C" __global__ void advance(uint2* position, const int2* velocity, const uint2* listed_at, int* is_stale, int n) {
  const int i = thread();
  if (i >= n) return;
  const uint2 p = position[i] = {position[i].x + velocity[i].x, position[i].y + velocity[i].y};
  if (!within(p, listed_at[i], skin / 2)) *is_stale = 1;
}

extern "C" __global__ void find_cells(const uint2* position, unsigned* cells, int n) {
  if (thread() < n) cells[thread()] = cell_of(position[thread()], 0, 0);
}

// `cells` is sorted, and `members` has the discs in that order.
extern "C" __global__ void list_neighbours(const uint2* position, const unsigned* cells, const long long* members,
                                           int* neighbours, int* counts, uint2* listed_at, int* is_stale, int n) {
  const int i = thread();
  if (i >= n) return;
  const uint2 p = listed_at[i] = position[i];
  int count = 0;
  for (int around = 0; around < 9; ++around) {
    const unsigned cell = cell_of(p, around % 3 - 1, around / 3 - 1);
    int at = 0;
    for (int end = n; at < end;) cells[(at + end) / 2] < cell ? at = (at + end) / 2 + 1 : end = (at + end) / 2;
    for (; at < n && cells[at] == cell && count < max_neighbours; ++at) {
      if (within(p, position[members[at]], radius + skin)) neighbours[count++ * n + i] = members[at];
    }
  }
  counts[i] = count;
  *is_stale = 0;
}

extern "C" __global__ void push(const uint2* position, int2* velocity, const int* neighbours, const int* counts, int n) {
  const int i = thread();
  if (i >= n) return;
  int2 v = velocity[i];
  for (int k = 0; k < counts[i]; ++k) repel(position[i], position[neighbours[k * n + i]], v);
  velocity[i] = v;
}

// The reference, with no list.
extern "C" __global__ void push_all_pairs(const uint2* position, int2* velocity, int n) {
  const int i = thread();
  if (i >= n) return;
  int2 v = velocity[i];
  for (int j = 0; j < n; ++j) repel(position[i], position[j], v);
  velocity[i] = v;
}
