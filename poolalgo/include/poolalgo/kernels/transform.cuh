#pragma once

#include <poolalgo/kernels/common.cuh>

namespace poolalgo::detail {

// Each thread takes Items neighbours, so that aligned columns move in 16-byte words. A thread reads its rows before
// it writes them, so an output may be any input.
template <int Items, class Function, class... In, class... Out>
POOLALGO_DEVICE void transform(length rows, i64 width, const Function& function, columns<In...> input,
                               columns<Out...> out) {
  const auto apply = [&](const row<In...>& items) { return convert_row<row<Out...>>(function(items)); };
  const i64 n = rows.get() * width;
  const i64 packs = input.aligned() && out.aligned() ? n / Items : 0;
  const auto packed_in = bit_cast<columns<pack<In, Items>...>>(input);
  const auto packed_out = bit_cast<columns<pack<Out, Items>...>>(out);
  for (i64 i = grid_thread(); i < packs; i += grid_threads()) {
    const auto loaded = packed_in.load(i);
    row<pack<Out, Items>...> stored;
#pragma unroll
    for (int u = 0; u < Items; ++u) {
      row<In...> items;
      for_each_index<sizeof...(In)>([&]<int C>(constant<C>) { get<C>(items) = get<C>(loaded).items[u]; });
      const auto results = apply(items);
      for_each_index<sizeof...(Out)>([&]<int C>(constant<C>) { get<C>(stored).items[u] = get<C>(results); });
    }
    packed_out.store(i, stored);
  }
  for (i64 i = packs * Items + grid_thread(); i < n; i += grid_threads()) out.store(i, apply(input.load(i)));
}

}  // namespace poolalgo::detail
