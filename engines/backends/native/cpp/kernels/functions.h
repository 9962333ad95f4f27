// The exponential and the activation functions. A NaN stays a NaN in each, so that an overflow reaches the verdict.
#pragma once

#include "vectors.h"

namespace specdec {
namespace {

constexpr float kLog2E = 1.44269504f;

inline Ints nearest_integer(Floats x) { return Ints(Bits(x + kRounder) - Bits(splat(kRounder))); }

template <int Count>
inline Floats polynomial(Floats x, const float (&highest_first)[Count]) {
    Floats y = splat(highest_first[0]);
    UNROLL
    for (int index = 1; index < Count; ++index) {
        y = fma(y, x, splat(highest_first[index]));
    }
    return y;
}

// Computes exp(x) for x <= 0, as 2^n * exp(rest).
inline Floats exp_negative(Floats x) {
    constexpr float kNegligible = -60;  // below it the result is 0, which keeps slow denormals out of later products
    constexpr float kLn2 = 0.693147181f;
    constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    constexpr int kMantissaBits = 23;

    Floats rounded = fma(x, splat(kLog2E), splat(kRounder));
    Floats rest = fma(rounded - kRounder, splat(-kLn2), x);
    Floats power = Floats((Bits(rounded) << kMantissaBits) + Bits(splat(1)));
    return x < kNegligible ? Floats{} : polynomial(rest, kTaylor) * power;
}

// Replaces each value x with `combine(x, exp(exponent(x)))`. The exponentials have a loop of their own, since the CPU
// cannot overlap the turns of a longer one.
template <class Exponent, class Combine>
inline void map_with_exp(float* values, int count, Exponent exponent, Combine combine) {
    constexpr int kAtOnce = kTileRows * kPanel;
    for (; count > 0; count -= kAtOnce, values += kAtOnce) {
        alignas(Floats) float powers[kAtOnce];
        const int end = smaller(count, kAtOnce);
        for (int index = 0; index < end; index += kLanes) {
            store(powers + index, exp_negative(exponent(load(values + index))));
        }
        for (int index = 0; index < end; index += kLanes) {
            store(values + index, combine(load(values + index), load(powers + index)));
        }
    }
}

// Replaces each value x with x * sigmoid(argument(x)). The argument must have the sign of x.
template <class Argument>
inline void gate_by_sigmoid(float* values, int count, Argument argument) {
    map_with_exp(
        values, count, [&](Floats x) { return -absolute(argument(x)); },
        [&](Floats x, Floats small) { return x * ((x < 0 ? small : splat(1)) / (small + 1)); });
}

// `bell` is exp(-x^2 / 2). The normal CDF is Abramowitz and Stegun's formula 26.2.17, which is accurate to 1e-7.
inline Floats gelu(Floats x, Floats bell) {
    constexpr float kSlope = 0.2316419f;
    constexpr float kSeries[] = {1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
    constexpr float kDensityAtZero = 0.398942280f;

    Floats t = 1 / fma(absolute(x), splat(kSlope), splat(1));
    Floats tail = polynomial(t, kSeries) * (t * kDensityAtZero) * bell;
    return x * (x < 0 ? tail : 1 - tail);
}

// Works in place. `count` is a multiple of kLanes.
inline void activate(Activation kind, float* values, int count) {
    constexpr float kTanhSlope = 1.59576912f;  // 2 * sqrt(2 / pi), since (1 + tanh(y)) / 2 is sigmoid(2y)
    constexpr float kTanhCubic = 0.044715f;
    switch (kind) {
        case Activation::kRelu:
            for (int index = 0; index < count; index += kLanes) {
                const Floats x = load(values + index);
                store(values + index, x < 0 ? Floats{} : x);
            }
            return;
        case Activation::kGelu:
            return map_with_exp(values, count, [](Floats x) { return x * x * -0.5f; }, gelu);
        case Activation::kGeluTanh:
            return gate_by_sigmoid(values, count,
                                   [&](Floats x) { return x * kTanhSlope * fma(x * x, splat(kTanhCubic), splat(1)); });
        case Activation::kSilu:
            return gate_by_sigmoid(values, count, [](Floats x) { return x; });
        case Activation::kNone:
            return;
    }
}

}  // namespace
}  // namespace specdec
