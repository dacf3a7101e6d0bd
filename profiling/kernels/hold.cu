// Keeps a stream busy until the host sets `released`, or `limit` nanoseconds pass.
extern "C" __global__ void hold(const volatile int* released, unsigned long long limit) {
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do {
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  } while (!*released && now - start < limit);
}
