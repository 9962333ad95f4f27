// Loading, reducing and looping over vectors. See all.h for what this builds on.
#pragma once

namespace specdec {
namespace {

template <class V = Floats>
inline V load(const void* from) {
    V x;
    std::memcpy(&x, from, sizeof x);
    return x;
}

inline void store(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }

inline Floats splat(float x) { return x - Floats{}; }

inline Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

inline Floats absolute(Floats x) { return Floats(Ints(x) & INT32_MAX); }

template <class T>
inline T larger(T a, T b) {
    return a > b ? a : b;
}

template <class T>
inline T smaller(T a, T b) {
    return a < b ? a : b;
}

// The first `count` lanes of x, and `filler` in the others. What lies past a row's end may be anything.
inline Floats first_lanes(Floats x, int count, float filler = 0) {
    static constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load<Ints>(kIndices) < count ? x : splat(filler);
}

// Combines the two halves of a vector until one lane is left.
template <class Lane, int Count = kLanes, class Combine>
inline Lane reduce(Vector<Lane, Count> x, Combine combine) {
    if constexpr (Count == 2) {
        return combine(x[0], x[1]);
    } else {
        Vector<Lane, Count / 2> halves[2];
        std::memcpy(halves, &x, sizeof x);
        return reduce<Lane, Count / 2>(combine(halves[0], halves[1]), combine);
    }
}

constexpr auto kPlus = [](auto a, auto b) { return a + b; };
constexpr auto kLarger = [](auto a, auto b) { return larger(a, b); };

// The sum of `count` terms, which `terms(index)` gives a vector at a time. It always runs in kBlock lanes, so that
// every instruction set rounds alike.
template <class Terms>
inline float sum(int count, Terms terms) {
    constexpr int kParts = kBlock / kLanes;
    Floats parts[kParts] = {};
    for (int block = 0; block < count; block += kBlock) {
        UNROLL
        for (int part = 0; part < kParts; ++part) {
            int index = block + part * kLanes;
            parts[part] += first_lanes(terms(index), count - index);
        }
    }
    UNROLL
    for (int half = kParts / 2; half > 0; half /= 2) {
        UNROLL
        for (int part = 0; part < half; ++part) {
            parts[part] += parts[part + half];
        }
    }
    return reduce<float>(parts[0], kPlus);
}

// Calls `body` with a count from 1 to Most, as a constant that a template can take.
template <int Most, class Body>
inline void with_constant(int count, Body body) {
    if constexpr (Most > 1) {
        if (count < Most) {
            return with_constant<Most - 1>(count, body);
        }
    }
    body(std::integral_constant<int, Most>{});
}

// Calls `body(constant size, first)` for as few runs of at most Most as cover `count`, all of about the same size.
template <int Most, class Body>
inline void in_even_runs(int count, Body body) {
    int first = 0;
    for (int runs = ceil_div(count, Most); runs > 0; --runs) {
        int size = runs == 1 ? count - first : ceil_div(count - first, runs);
        with_constant<Most>(size, [&](auto constant) { body(constant, first); });
        first += size;
    }
}

// Prefetches into the L2 cache. Prefetching into L1 makes a pass of four tokens 1.5 times slower on Zen 4. The address
// is a number, since it may lie past the end of its array.
inline void prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2); }

}  // namespace
}  // namespace specdec
