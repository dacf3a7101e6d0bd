#pragma once

#include <poolalgo/kernels/move.cuh>

namespace poolalgo::detail {

// Each thread takes Items neighbours, so that aligned columns move in 16-byte words. A thread reads its rows before
// it writes them, so an output may be any input.
template <int Items, class Input, class... Out>
POOLALGO_DEVICE void transform(length rows, i64 width, const Input& input, columns<Out...> out) {
  const i64 n = rows.get() * width;
  const i64 packs = Items > 1 && input.stored().aligned() && out.aligned() ? n / Items : 0;
  for (i64 i = grid_thread(); i < packs; i += grid_threads()) {
    const auto loaded = in_packs<pack, Items>(input.stored()).load(i);
    row<pack<Out, Items>...> results;
#pragma unroll
    for (int u = 0; u < Items; ++u) {
      const auto items = convert_row<row<Out...>>(unpack(input, loaded, u, u64(i) * Items | u));
      for_each_index<sizeof...(Out)>([&]<int C>(constant<C>) { get<C>(results).items[u] = get<C>(items); });
    }
    in_packs<pack, Items>(out).store(i, results);
  }
#pragma unroll 1
  for (i64 i = packs * Items + grid_thread(); i < n; i += grid_threads()) {
    out.store(i, convert_row<row<Out...>>(input.load(i)));
  }
}

template <int Items, class Input, class... Out>
POOLALGO_DEVICE void transform_to_end(length rows, i64 width, const Input& input, columns<Out...> out,
                                      placement place) {
  const i64 first = place.skipped.get();
  for_each_index<sizeof...(Out)>([&]<int C>(constant<C>) { get<C>(out.pointers) += first * width; });
  transform<Items>({smaller(rows.get(), place.capacity - first), nullptr, nullptr}, width, input, out);
}

}  // namespace poolalgo::detail
