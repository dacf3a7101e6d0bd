// Finding an item in a strided array from its flat position. planning/places.py builds the argument.
#pragma once

#include <poolalgo/kernels/common.cuh>

namespace poolalgo::detail {

template <class Index, int Rank>
struct strided_places {
  u64 extents[Rank];
  u64 reciprocals[Rank];  // The greatest Index over each extent. Multiplying by it gives the quotient, or one less.
  i64 steps[Rank];

  POOLALGO_DEVICE i64 operator()(i64 position) const {
    Index rest = position;
    i64 place = 0;
#pragma unroll
    for (int axis = Rank - 1; axis > 0; --axis) {
      const Index extent = extents[axis];
      Index quotient = sizeof(Index) == 4 ? __umulhi(rest, reciprocals[axis]) : __umul64hi(rest, reciprocals[axis]);
      Index index = rest - quotient * extent;
      if (index >= extent) index -= extent, ++quotient;
      place += index * steps[axis];
      rest = quotient;
    }
    return place + rest * steps[0];
  }
};

// A column that is broadcast, in the form of a traced function with no parameters.
template <class T, class Places>
struct broadcast {
  const T* items;
  Places places;

  POOLALGO_DEVICE row<T> operator()(row<>, i64 position, const fault_log&) const { return {items[places(position)]}; }
};

}  // namespace poolalgo::detail
