// The step of docs/examples/monte_carlo.py as one kernel. Three banks take turns: it reads one, fills the next, and
// empties the third. Its survivors land in any order, and its four draws come from two blocks of Philox.
#include <poolalgo/kernels/random.cuh>
#include <poolalgo/vector.cuh>

__global__ void transport(poolalgo::vector<const double, const double, const double> from,
                          poolalgo::vector<double, double, double> to, long long* third_count, const double* energies,
                          const double* cross_sections, int points, unsigned long long* tally, unsigned step) {
  namespace random = poolalgo::detail::ufunc;
  __shared__ unsigned counts[CELLS];
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x, n = from.size();
  if (i == 0) *third_count = 0;
  if (blockIdx.x * blockDim.x >= n) return;
  for (int cell = threadIdx.x; cell < CELLS; cell += blockDim.x) counts[cell] = 0;
  __syncthreads();

  double x = 0, direction = 0, energy = 0;
  bool survives = false;
  if (i < n) {
    const auto [old_x, old_direction, old_energy] = from[i];
    const auto first = random::philox({i, step, 0, 0}, 1), second = random::philox({i, step, 1, 0}, 1);
    const double e = fmin(fmax(old_energy, energies[0]), energies[points - 1]);
    int low = 0;
    for (int left = points - 1; left > 1; left -= left / 2) low += energies[low + left / 2] <= e ? left / 2 : 0;
    const double share = (e - energies[low]) / (energies[low + 1] - energies[low]);
    const double cross_section = cross_sections[low] + share * (cross_sections[low + 1] - cross_sections[low]);
    x = old_x + old_direction * random::to_exponential<double>(first.word<double>(0)) / cross_section;
    direction = 2 * random::unit<double>(first.word<double>(1)) - 1;
    energy = old_energy * (LEAST_KEPT + (1 - LEAST_KEPT) * random::unit<double>(second.word<double>(0)));
    survives = x >= 0 && x < DEPTH && random::unit<double>(second.word<double>(1)) >= ABSORBED;
    if (survives) atomicAdd(counts + int(x * (CELLS / DEPTH)), 1u);
  }
  to.block_push_back(survives, x, direction, energy);
  for (int cell = threadIdx.x; cell < CELLS; cell += blockDim.x) {
    if (counts[cell] != 0) atomicAdd(tally + cell, (unsigned long long)counts[cell]);
  }
}
