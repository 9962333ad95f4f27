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

using Bits = Vector<uint32_t, kLanes>;

inline Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// Loads kLanes stored floats, and widens them.
template <FloatType Type>
inline Floats load_as(const uint8_t* from) {
    if constexpr (Type == FloatType::kFloat32) {
        return load(from);
    } else if constexpr (Type == FloatType::kFloat16) {
        return load_halves(reinterpret_cast<const uint16_t*>(from));
    } else {
        return Floats(__builtin_convertvector(load<Vector<uint16_t, kLanes>>(from), Bits) << 16);
    }
}

// Calls `body` with the type as a constant that a template can take.
template <class Body>
inline void with_type(FloatType type, Body body) {
    switch (type) {
        case FloatType::kFloat32:
            return body(std::integral_constant<FloatType, FloatType::kFloat32>{});
        case FloatType::kFloat16:
            return body(std::integral_constant<FloatType, FloatType::kFloat16>{});
        case FloatType::kBfloat16:
            return body(std::integral_constant<FloatType, FloatType::kBfloat16>{});
        case FloatType::kScaledBytes:  // no weights have this type
            return;
    }
}

// The first (0) or the second (1) half of even[0], odd[0], even[1], odd[1] and so on.
inline Floats interleave(Floats even, Floats odd, int half) {
    Floats both = {};
    UNROLL
    for (int pair = 0; pair < kLanes / 2; ++pair) {
        const int lane = half * kLanes / 2 + pair;
        both[2 * pair] = even[lane];
        both[2 * pair + 1] = odd[lane];
    }
    return both;
}

inline Floats splat(float x) { return x - Floats{}; }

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

// Loads one vector of a row, with zeros past the row's end.
inline Floats part_of(const float* row, int index, int size) {
    return index < size ? first_lanes(load(row + index), size - index) : Floats{};
}

// Magnitudes are compared as integers, where a NaN is the largest. This minimum gives a row of zeros a scale.
inline Ints least_peak() { return Ints(splat(1e-30f)); }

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

inline float largest_score(const float* scores, int count) {
    Floats peaks = splat(-INFINITY);
    int key = 0;
    for (; key + 2 * kLanes <= count; key += 2 * kLanes) {
        peaks = larger(larger(load(scores + key), load(scores + key + kLanes)), peaks);
    }
    for (; key < count; key += kLanes) {
        peaks = larger(first_lanes(load(scores + key), count - key, -INFINITY), peaks);
    }
    return reduce<float>(peaks, kLarger);
}

// The sum of `count` terms, which `terms(index)` gives a vector at a time. It always runs in kBlock lanes, so that
// every instruction set rounds alike.
template <class Terms>
inline float sum(int count, Terms terms) {
    constexpr int kParts = kBlock / kLanes;
    Floats parts[kParts] = {};
    int block = 0;
    for (; block + kBlock <= count; block += kBlock) {
        UNROLL
        for (int part = 0; part < kParts; ++part) {
            parts[part] += terms(block + part * kLanes);
        }
    }
    if (block < count) {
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

// Calls `body(size, first)` for as few runs of at most `most` as cover `count`, all of about the same size.
template <class Body>
inline void for_even_runs(int count, int most, Body body) {
    if (count <= most) {
        return body(count, 0);
    }
    const int runs = ceil_div(count, most);
    const int shortest = count / runs;
    const int longer = count % runs;  // runs that have one more
    for (int run = 0, first = 0; run < runs; ++run) {
        const int size = shortest + (run < longer);
        body(size, first);
        first += size;
    }
}

// The same, with the size as a constant that a template can take.
template <int Most, class Body>
inline void in_even_runs(int count, Body body) {
    for_even_runs(count, Most, [&](int size, int first) {
        with_constant<Most>(size, [&](auto constant) { body(constant, first); });
    });
}

// Hides how a pointer was computed. Otherwise GCC keeps an offset for each load of an unrolled loop, and spills them.
template <class T>
inline const T* opaque(const T* pointer) {
    asm("" : "+r"(pointer));
    return pointer;
}

// Makes GCC finish this sum here. Otherwise it reorders the additions into a tree, and runs out of 16 registers.
template <class V>
inline void keep_order(V& sum) {
    if constexpr (kRegisters == 16) {
        asm("" : "+x"(sum));
    }
}

// Prefetches into the L2 cache. Prefetching into L1 makes a pass of four tokens 1.5 times slower on Zen 4. The address
// is a number, since it may lie past the end of its array.
inline void prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2); }

}  // namespace
}  // namespace specdec
