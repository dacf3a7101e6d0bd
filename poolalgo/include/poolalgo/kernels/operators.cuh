// The operator of a reduction or a scan. algorithms/operators.py builds it.
#pragma once

#include <poolalgo/kernels/common.cuh>

namespace poolalgo::detail {

enum class op_name { add, multiply, minimum, maximum, bitwise_and, bitwise_or, bitwise_xor };

template <op_name Name, class T>
POOLALGO_DEVICE T apply_named(T a, T b) {
  // Integer sums and products arrive unsigned, so they wrap; a narrow one must not be promoted to int.
  using wide = conditional<(sizeof(T) < 4), u32, T>;
  if constexpr (Name == op_name::add) return wide(a) + wide(b);
  if constexpr (Name == op_name::multiply) return wide(a) * wide(b);
  if constexpr (Name == op_name::minimum) return a < b || a != a ? a : b;
  if constexpr (Name == op_name::maximum) return a > b || a != a ? a : b;
  if constexpr (Name == op_name::bitwise_and) return a & b;
  if constexpr (Name == op_name::bitwise_or) return a | b;
  if constexpr (Name == op_name::bitwise_xor) return a ^ b;
}

// One named operator for each column.
template <op_name... Names>
struct named_op {
  static constexpr bool is_named = true;
  static constexpr op_name names[] = {Names...};
  u64 identities[sizeof...(Names)];

  template <class Value>
  POOLALGO_DEVICE Value operator()(const Value& a, const Value& b) const {
    Value combined;
    for_each_index<Value::size>(
        [&]<int C>(constant<C>) { get<C>(combined) = apply_named<names[C]>(get<C>(a), get<C>(b)); });
    return combined;
  }
};

// A traced function, which takes both operands as one row.
template <class Function>
struct function_op {
  static constexpr bool is_named = false;
  Function function;

  template <class... T>
  POOLALGO_DEVICE row<T...> operator()(const row<T...>& a, const row<T...>& b) const {
    row<T..., T...> both;
    for_each_index<sizeof...(T)>([&]<int C>(constant<C>) {
      get<C>(both) = get<C>(a);
      get<C + sizeof...(T)>(both) = get<C>(b);
    });
    return convert_row<row<T...>>(function(both));
  }
};

// `Value` is the row of accumulators. Use: op.store(out, i, op(op.initial(), op.lift(in.load(i)))).
template <class Value, class Combine, class Scalars>
struct operation {
  using value = Value;
  // A named operator commutes and has an identity. A function has neither: keep its operands in order, and never pad.
  static constexpr bool is_named = Combine::is_named;
  Combine combine;
  Scalars init;
  u64 has_init;

  POOLALGO_DEVICE Value operator()(const Value& earlier, const Value& later) const { return combine(earlier, later); }

  // Changes no value's bits, so for a float sum it is -0.0.
  POOLALGO_DEVICE Value identity() const
    requires is_named
  {
    Value result;
    for_each_index<Value::size>(
        [&]<int C>(constant<C>) { memcpy(&get<C>(result), &combine.identities[C], sizeof(get<C>(result))); });
    return result;
  }
  // The result for no items, which goes once in front of the others: `init`, or else the identity (0.0 for a sum).
  POOLALGO_DEVICE Value initial() const {
    Value result;
    for_each_index<Value::size>([&]<int C>(constant<C>) { assign(get<C>(result), get<C>(init).get()); });
    return result;
  }
  template <class... T>
  POOLALGO_DEVICE static Value lift(const row<T...>& items) {
    return convert_row<Value>(items);
  }
  template <class... T>
  POOLALGO_DEVICE static void store(const columns<T...>& to, i64 index, const Value& result) {
    to.store(index, convert_row<row<T...>>(result));
  }
};

// The sums of an `operation` whose last column counts the items, divided by that count.
template <class Sums>
struct mean : Sums {
  using value = typename Sums::value;
  static constexpr int last = value::size - 1;

  template <class... T>
  POOLALGO_DEVICE static value lift(const row<T...>& items) {
    value lifted;
    for_each_index<last>([&]<int C>(constant<C>) { assign(get<C>(lifted), get<C>(items)); });
    get<last>(lifted) = 1;
    return lifted;
  }
  template <class... T>
  POOLALGO_DEVICE static void store(const columns<T...>& to, i64 index, value sums) {
    for_each_index<last>([&]<int C>(constant<C>) { get<C>(sums) /= get<last>(sums); });
    Sums::store(to, index, sums);
  }
};

}  // namespace poolalgo::detail
