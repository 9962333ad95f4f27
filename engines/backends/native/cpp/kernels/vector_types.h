// What an instruction set's file needs before it defines its primitives.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#include "kernels.h"

// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define UNROLL _Pragma("GCC unroll 16")

namespace specdec {

template <class Lane, int Count>
struct VectorType {
    typedef Lane type __attribute__((vector_size(sizeof(Lane) * Count)));
};

// The compiler's own vectors. Operators work lane by lane, and a cast between two of them keeps the bits.
template <class Lane, int Count>
using Vector = typename VectorType<Lane, Count>::type;

}  // namespace specdec
