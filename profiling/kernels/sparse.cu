// A matrix in compressed rows times a vector, with a thread for each row.
extern "C" __global__ void multiply(const double* values, const int* columns, const int* offsets, const double* x,
                                    double* product, int n) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= n) return;
  double total = 0;
  for (int at = offsets[row]; at < offsets[row + 1]; ++at) total += values[at] * x[columns[at]];
  product[row] = total;
}
