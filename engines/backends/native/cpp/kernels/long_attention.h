// Attention of a long sequence to itself, in 16-bit integers, which x86 multiplies twice as fast as floats.
//
// A 32-bit word holds a pair of levels. Sums of integers do not depend on their order, so a pair is whichever two are
// cheapest to put together: the same lane of two neighbouring vectors.
#pragma once

#include "functions.h"

namespace specdec {
namespace {

constexpr int kSpan = 2 * kLanes;  // columns whose sums stay in registers, and levels that make kLanes pairs

// A weight times a value, summed over kKeysInASum keys, just fits in 32 bits.
constexpr int kKeysInASum = 128;
constexpr float kWeightLevels = 32700;
constexpr float kValueLevels = 511;

constexpr int kRowsAhead = 12;  // that are prefetched

inline void store_ints(int32_t* to, Ints x) { std::memcpy(to, &x, sizeof x); }

inline Ints paired(Ints low, Ints high) { return Ints((Bits(low) & 0xffff) | Bits(high) << 16); }

// A head's rows lie far apart, so the CPU does not prefetch them by itself. The row may be past the last.
inline void prefetch_row(const float* rows, size_t stride, int row, int size) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(rows) + row * stride * sizeof(float);
    for (size_t byte = 0; byte < size * sizeof(float); byte += kCacheLine) {
        prefetch(start + byte);
    }
}

inline float peak_of(const float* rows, size_t stride, int count, int size) {
    Ints peaks = least_peak();
    for (int row = 0; row < count; ++row) {
        prefetch_row(rows, stride, row + kRowsAhead, size);
        for (int index = 0; index < size; index += kLanes) {
            peaks = larger(peaks, Ints(absolute(part_of(rows + row * stride, index, size))));
        }
    }
    const int32_t bits = reduce<int32_t>(peaks, kLarger);
    return load<float>(&bits);
}

// A query or a key, as round_up(size, kSpan) / 2 pairs that lie `step` words apart.
inline void store_pairs(const float* row, int size, float factor, int32_t* pairs, size_t step) {
    for (int index = 0; index < size; index += kSpan) {
        const Ints words = paired(nearest_integer(part_of(row, index, size) * factor),
                                  nearest_integer(part_of(row, index + kLanes, size) * factor));
        for (int lane = 0; lane < kLanes; ++lane) {
            pairs[(index / 2 + lane) * step] = words[lane];
        }
    }
}

// The products of kQueryTile rows of `count` pairs with `columns`, which is [count][kSpan].
inline void multiply_pairs(const int32_t* rows, size_t stride, const int32_t* columns, size_t count,
                           Ints (&sums)[kQueryTile][2]) {
    UNROLL
    for (int row = 0; row < kQueryTile; ++row) {
        sums[row][0] = sums[row][1] = Ints{};
    }
#pragma GCC unroll 4
    for (size_t pair = 0; pair < count; ++pair) {
        const Ints left = load<Ints>(columns + pair * kSpan);
        const Ints right = load<Ints>(columns + pair * kSpan + kLanes);
        UNROLL
        for (int row = 0; row < kQueryTile; ++row) {
            const Ints both = Ints{} + rows[row * stride + pair];
            sums[row][0] = dot_pairs(sums[row][0], left, both);
            sums[row][1] = dot_pairs(sums[row][1], right, both);
        }
    }
}

// kWeightLevels * 2^x for x <= 0. The cubic is good to 1e-4.
inline Floats weights_of(Floats x) {
    constexpr float kCubic[] = {0.05517166f * kWeightLevels, 0.24261112f * kWeightLevels, 0.69326099f * kWeightLevels,
                                0.99992807f * kWeightLevels};
    constexpr int kMantissaBits = 23;
    x = larger(x, splat(-40));  // where even kMostLongKeys weights add up to nothing
    const Floats rounded = x + kRounder;
    const Floats near_one = polynomial(x - (rounded - kRounder), kCubic);
    return Floats(Bits(near_one) + (Bits(rounded) << kMantissaBits));
}

// One head's keys and values as levels, and the room for a tile of queries. All of it lies in the caller's scratch.
class LongHead {
public:
    explicit LongHead(const LongAttention& head)
        : head_(head),
          channels_(round_up(head.size, kSpan)),
          padded_(round_up(head.keys, kSpan)),
          levels_(smaller(std::floor(std::sqrt(float(1 << 30) / head.size)) - 1, float(INT16_MAX))),
          keys_(head.scratch),
          values_(keys_ + size_t(padded_) * channels_ / 2),
          scores_(values_ + size_t(padded_) * channels_ / 2),
          queries_(scores_ + size_t(kQueryTile) * padded_),
          value_peaks_(reinterpret_cast<float*>(queries_ + kQueryTile * channels_ / 2)),
          totals_(value_peaks_ + channels_) {
        store_keys();
        store_values();
    }

    // Up to kQueryTile queries. If there are fewer, the last is repeated.
    void attend(Range queries) {
        float rates[kQueryTile];  // from a score to a power of two
        for (int row = 0; row < kQueryTile; ++row) {
            const float* query = head_.queries + smaller(queries.first + row, queries.end - 1) * head_.stride;
            const float peak = peak_of(query, head_.stride, 1, head_.size);
            prefetch_row(head_.output, head_.output_stride, queries.first + row, head_.size);
            store_pairs(query, head_.size, levels_ / peak, queries_ + row * channels_ / 2, 1);
            rates[row] = peak / levels_ * (key_peak_ / levels_) * head_.scale * kLog2E;
        }
        score();
        float weight_sums[kQueryTile];
        for (int row = 0; row < kQueryTile; ++row) {
            weight_sums[row] = weigh(scores_ + size_t(row) * padded_, rates[row]);
        }
        mix();
        for (int row = 0; row < queries.end - queries.first; ++row) {
            const float factor = std::isfinite(rates[row]) ? 1 / (weight_sums[row] * kValueLevels) : NAN;
            float* output = head_.output + (queries.first + row) * head_.output_stride;
            for (int index = 0; index < head_.size; ++index) {
                output[index] = totals_[row * channels_ + index] * factor * value_peaks_[index];
            }
        }
    }

private:
    // As [span of keys][pair of channels][key]. The padding repeats the last key, and so is never alone the best.
    void store_keys() {
        key_peak_ = peak_of(head_.key_rows, head_.stride, head_.keys, head_.size);
        for (int key = 0; key < padded_; ++key) {
            int32_t* first_pair = keys_ + size_t(key / kSpan) * kSpan * channels_ / 2 + key % kSpan;
            const float* row = head_.key_rows + smaller(key, head_.keys - 1) * head_.stride;
            store_pairs(row, head_.size, levels_ / key_peak_, first_pair, kSpan);
        }
    }

    // As [span of channels][pair of keys][channel], with a scale for each channel.
    void store_values() {
        auto part = [&](int key, int index) {
            return key < head_.keys ? part_of(head_.value_rows + key * head_.stride, index, head_.size) : Floats{};
        };
        for (int index = 0; index < channels_; index += kLanes) {
            store(value_peaks_ + index, Floats(least_peak()));
        }
        for (int key = 0; key < head_.keys; ++key) {
            prefetch_row(head_.value_rows, head_.stride, key + kRowsAhead, head_.size);
            for (int index = 0; index < channels_; index += kLanes) {
                float* peaks = value_peaks_ + index;
                store(peaks, Floats(larger(load<Ints>(peaks), Ints(absolute(part(key, index))))));
            }
        }
        for (int pair = 0; pair < padded_ / 2; ++pair) {
            const int key = pair / kLanes * kSpan + pair % kLanes;
            for (int index = 0; index < channels_; index += kLanes) {
                const Floats factors = kValueLevels / load(value_peaks_ + index);
                store_ints(values_ + (size_t(index / kSpan) * padded_ / 2 + pair) * kSpan + index % kSpan,
                           paired(nearest_integer(part(key, index) * factors),
                                  nearest_integer(part(key + kLanes, index) * factors)));
            }
        }
    }

    __attribute__((noinline)) void score() const {
        const int pairs = channels_ / 2;
        const size_t padded = padded_;
        int32_t* scores = scores_;
        for (size_t key = 0; key < padded; key += kSpan) {
            Ints sums[kQueryTile][2];
            multiply_pairs(queries_, pairs, keys_ + key * pairs, pairs, sums);
            UNROLL
            for (int row = 0; row < kQueryTile; ++row) {
                store_ints(scores + row * padded + key, sums[row][0]);
                store_ints(scores + row * padded + key + kLanes, sums[row][1]);
            }
        }
    }

    // Overwrites the first half of a query's scores with pairs of weights, and returns the weights' sum.
    __attribute__((noinline)) float weigh(int32_t* scores, float rate) const {
        const int padded = padded_;
        const int keys = head_.keys;
        Ints peaks = load<Ints>(scores);
        for (int key = 0; key < padded; key += kSpan) {
            peaks = larger(peaks, larger(load<Ints>(scores + key), load<Ints>(scores + key + kLanes)));
        }
        const uint32_t peak = reduce<int32_t>(peaks, kLarger);
        auto weights_at = [&](int key) {  // rounded into the low 16 bits
            return Ints(weights_of(to_floats(Ints(load<Bits>(scores + key) - peak)) * rate) + kRounder);
        };
        const Ints ones = Ints{} + 0x10001;
        Ints total = {};
        for (int key = 0; key < padded; key += kSpan) {
            Ints low = weights_at(key);
            Ints high = weights_at(key + kLanes);
            if (key + kSpan > keys) {
                low = Ints(first_lanes(Floats(low), keys - key));
                high = Ints(first_lanes(Floats(high), keys - key - kLanes));
            }
            const Ints pairs = paired(low, high);
            store_ints(scores + key / 2, pairs);
            total = dot_pairs(total, pairs, ones);
        }
        return float(reduce<uint32_t>(Bits(total), kPlus));
    }

    __attribute__((noinline)) void mix() const {
        const int pairs = padded_ / 2;
        const int channels = channels_;
        float* totals = totals_;
        std::memset(totals, 0, sizeof(float) * kQueryTile * channels);
        for (int index = 0; index < channels; index += kSpan) {
            for (int pair = 0; pair < pairs; pair += kKeysInASum / 2) {
                Ints sums[kQueryTile][2];
                const int32_t* columns = values_ + size_t(index) * pairs + size_t(pair) * kSpan;
                multiply_pairs(scores_ + pair, 2 * pairs, columns, smaller(kKeysInASum / 2, pairs - pair), sums);
                UNROLL
                for (int row = 0; row < kQueryTile; ++row) {
                    float* total = totals + row * channels + index;
                    store(total, load(total) + to_floats(sums[row][0]));
                    store(total + kLanes, load(total + kLanes) + to_floats(sums[row][1]));
                }
            }
        }
    }

    const LongAttention head_;
    const int channels_;
    const int padded_;    // keys
    const float levels_;  // of queries and keys, at which the difference of two scores fits in 32 bits
    int32_t* const keys_;
    int32_t* const values_;
    int32_t* const scores_;
    int32_t* const queries_;
    float* const value_peaks_;
    float* const totals_;
    float key_peak_ = 0;
};

void attend_long(const LongAttention& attention, Range queries) {
    LongHead head(attention);
    for (int first = queries.first; first < queries.end; first += kQueryTile) {
        head.attend({first, smaller(first + kQueryTile, queries.end)});
    }
}

}  // namespace
}  // namespace specdec
