// A faster int8 product of several rows for AVX2, with the same bits as the plain one.
//
// AVX2 needs two multiplications for each step: one adds neighbouring products into 16 bits, and one widens those sums
// to 32. Here four steps are added in 16 bits and widened together, which takes five multiplications instead of eight.
// The 16-bit sums wrap around, so they are right whenever the true sum of their eight products, an *octet*, fits.
// That sum is at most the length of the eight weights times the length of the eight activations. A group for which
// this bound is too high takes the plain way.
#pragma once

#include "int8_product.h"

namespace specdec {
namespace {

using Shorts = Vector<uint16_t, 2 * kLanes>;
using Octets = Vector<uint16_t, kOctets>;  // a value for each octet of a group

constexpr int kOctetSteps = 4;
constexpr int kLeastOctetRows = 2;  // a single row waits for memory

// `halved_squares` keeps a sum of squares within 16 bits. The high half of the product of two such sums must be below
// this, which is 32767^2 / 2^18, less 1.6% because -128 is measured as -127.
constexpr uint16_t kOctetLimit = 4030;

inline Shorts multiply_bytes(Ints unsigned_bytes, Ints signed_bytes) {
    return Shorts(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
}

// Half the sum of the squares of each two neighbouring signed bytes, rounded up.
inline Shorts halved_squares(Ints bytes) {
    const Ints sizes = Ints(_mm256_min_epu8(_mm256_abs_epi8(__m256i(bytes)), _mm256_set1_epi8(INT8_MAX)));
    return Shorts(_mm256_avg_epu16(__m256i(multiply_bytes(sizes, sizes)), __m256i{}));
}

// Sums each octet of a group of activations. The vectors have a lane for each of its steps.
inline Octets octet_sums(Shorts first, Shorts second) {
    const __m256i a = __m256i(first), b = __m256i(second);
    const __m256i halves = _mm256_add_epi16(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
    const __m256i sums = _mm256_add_epi16(halves, _mm256_unpackhi_epi64(halves, halves));
    return Octets(_mm_unpacklo_epi32(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1)));
}

void quantize_with_octets(const float* row, const float* factors, int width, QuantizedGroup* groups) {
    quantize(row, factors, width, groups);
    const Ints offsets = Ints(_mm256_set1_epi8(char(kWeightOffset)));
    for (int index = 0; index < ceil_div(width, kGroup); ++index) {
        QuantizedGroup& group = groups[size_t(index) * kTileRows];
        const Ints first = load<Ints>(group.values), second = load<Ints>(group.values + sizeof(Ints));
        const Octets corrections = -octet_sums(multiply_bytes(offsets, first), multiply_bytes(offsets, second));
        const Octets squares = octet_sums(halved_squares(first), halved_squares(second));
        std::memcpy(group.octet_corrections, &corrections, sizeof corrections);
        std::memcpy(group.octet_squares, &squares, sizeof squares);
    }
}

// For each octet of a group, the largest halved sum of squares among a panel's columns.
inline Octets largest_squares(const uint8_t* weights) {
    const Ints offsets = Ints(_mm256_set1_epi8(char(kWeightOffset)));
    Vector<int32_t, kOctets / 2> pairs;
    UNROLL
    for (int pair = 0; pair < kOctets / 2; ++pair, weights += kOctetSteps * kStepBytes) {
        Shorts largest = {};
        UNROLL
        for (int column = 0; column < kPanel; column += kLanes) {
            Shorts sums = {};
            UNROLL
            for (int step = 0; step < kOctetSteps; ++step) {
                sums += halved_squares(load<Ints>(weights + step * kStepBytes + column * kQuad) ^ offsets);
            }
            largest = larger(largest, sums);
        }
        const __m256i lanes = __m256i(largest);
        __m128i peaks = _mm_max_epu16(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1));
        peaks = _mm_max_epu16(peaks, _mm_srli_si128(peaks, 8));
        pairs[pair] = _mm_cvtsi128_si32(_mm_max_epu16(peaks, _mm_srli_si128(peaks, 4)));
    }
    return Octets(pairs);
}

void measure_panel(const uint8_t* panel, int groups, uint16_t* octet_squares) {
    for (int group = 0; group < groups; ++group) {
        const Octets squares = largest_squares(panel + panel_bytes(group));
        std::memcpy(octet_squares + group * kOctets, &squares, sizeof squares);
    }
}

template <int Rows>
inline bool octets_fit(const QuantizedGroup* rows, Octets weight_squares) {
    Octets squares = load<Octets>(rows[0].octet_squares);
    UNROLL
    for (int row = 1; row < Rows; ++row) {
        squares = larger(squares, load<Octets>(rows[row].octet_squares));
    }
    const __m128i bounds = _mm_mulhi_epu16(__m128i(squares), __m128i(weight_squares));
    return _mm_movemask_epi8(_mm_cmpgt_epi16(_mm_srli_epi16(bounds, 1), _mm_set1_epi16(kOctetLimit / 2 - 1))) == 0;
}

// Like add_group, for octets that fit.
template <int Rows>
inline void add_octets(const QuantizedGroup* rows, const uint8_t* weights, const float* earlier, float* totals,
                       Lookahead* ahead) {
    Ints sums[Rows][kSumVectors];
    UNROLL
    for (int pair = 0; pair < kOctets / 2; ++pair) {
        Shorts octets[Rows][kSumVectors];
        UNROLL
        for (int count = 0; count < kOctetSteps; ++count) {
            const int step = pair * kOctetSteps + count;
            if (ahead) {
                ahead->prefetch_next();
            }
            Ints columns[kSumVectors];
            UNROLL
            for (int vector = 0; vector < kSumVectors; ++vector) {
                columns[vector] = load<Ints>(weights + step * kStepBytes + vector * sizeof(Ints));
            }
            UNROLL
            for (int row = 0; row < Rows; ++row) {
                const Ints quad = Ints{} + load<int32_t>(rows[row].values + step * kQuad);
                const Shorts corrections = Shorts(Ints{} + load<int32_t>(rows[row].octet_corrections + 2 * pair));
                UNROLL
                for (int vector = 0; vector < kSumVectors; ++vector) {
                    Shorts sum = count == 0 ? corrections : octets[row][vector];
                    sum += multiply_bytes(columns[vector], quad);
                    keep_order(sum);
                    octets[row][vector] = sum;
                }
            }
        }
        UNROLL
        for (int row = 0; row < Rows; ++row) {
            UNROLL
            for (int vector = 0; vector < kSumVectors; ++vector) {
                const Ints widened = Ints(_mm256_madd_epi16(__m256i(octets[row][vector]), _mm256_set1_epi16(1)));
                const Ints sum = pair == 0 ? widened : sums[row][vector] + widened;
                if (pair + 1 < kOctets / 2) {
                    sums[row][vector] = sum;
                    asm("" : "+m"(sums[row][vector]));  // the octets need the registers
                } else {
                    const int at = row * kPanel + vector * kLanes;
                    store(totals + at, fma(to_floats(sum), splat(rows[row].scale), load(earlier + at)));
                }
            }
        }
    }
}

// Adds one group of a whole panel to the totals of Rows rows. If this were inlined, GCC would compute what the two ways
// share before it chooses one, and spill that.
template <int Rows, bool Fit, bool Streams>
__attribute__((noinline)) void add_columns(const QuantizedGroup* rows, const uint8_t* weights, const float* earlier,
                                           float* totals, Lookahead& shared) {
    Lookahead own = shared;  // a copy, which stays in registers
    Lookahead* ahead = Streams ? &own : nullptr;
#pragma GCC unroll 1
    for (int column = 0; column < kPanel; column += kSumVectors * kLanes) {
        asm volatile("" ::: "memory");  // as in add_panel
        if constexpr (Fit) {
            add_octets<Rows>(rows, weights + column * kQuad, earlier + column, totals + column, ahead);
        } else {
            add_group<Rows>(rows, weights + column * kQuad, earlier + column, totals + column, ahead);
        }
    }
    shared = own;
}

// A single tile `Streams` through the weights, and prefetches as it goes. With several, each tile prefetches its share
// of the next panel before each group, which takes fewer instructions.
template <bool Streams>
void multiply_tiles(const Int8Product& shared, Range rows, int panel) {
    alignas(kCacheLine) static constexpr float kZeros[kSumRows * kPanel] = {};
    const Int8Product product = shared;  // a copy, which no store to the output can change
    const size_t bytes = panel_bytes(product.groups);
    const uint8_t* weights = product.weights + panel * bytes;
    const uint16_t* weight_squares = product.octet_squares + size_t(panel) * product.groups * kOctets;
    const int lines = ceil_div(panel_bytes(1) / kCacheLine, ceil_div(rows.end - rows.first, kTileRows));
    uintptr_t next_panel = reinterpret_cast<uintptr_t>(weights) + bytes;
    Lookahead ahead(weights, bytes, Streams ? ceil_div(rows.end - rows.first, kSumRows) : 1);

    for (int first_row = rows.first; first_row < rows.end; first_row += kTileRows) {
        const Range tile = {first_row, smaller(first_row + kTileRows, rows.end)};
        prefetch_outputs<kPanel>(product.epilogue, tile, panel);
        const QuantizedGroup* inputs = product.input + first_group(first_row, product.groups);
        alignas(kCacheLine) float totals[kTileRows * kPanel];
        for (int group = 0; group < product.groups; ++group) {
            for (int line = 0; !Streams && line < lines; ++line, next_panel += kCacheLine) {
                prefetch(next_panel);
            }
            auto add_run = [&](auto run, int row) __attribute__((always_inline)) {
                const QuantizedGroup* input = inputs + size_t(group) * kTileRows + row;
                float* own = totals + row * kPanel;
                const float* earlier = group == 0 ? kZeros : own;
                if (octets_fit<run>(input, load<Octets>(weight_squares + group * kOctets))) {
                    add_columns<run, true, Streams>(input, weights + panel_bytes(group), earlier, own, ahead);
                } else {
                    add_columns<run, false, Streams>(input, weights + panel_bytes(group), earlier, own, ahead);
                }
            };
            if (tile.end - tile.first == kTileRows) {
                add_run(std::integral_constant<int, kTileRows / 2>{}, 0);
                add_run(std::integral_constant<int, kTileRows / 2>{}, kTileRows / 2);
            } else {
                in_even_runs<kSumRows>(tile.end - tile.first, add_run);
            }
        }
        finish<kPanel>(product.epilogue, totals, tile, panel);
    }
}

void multiply_with_octets(const Int8Product& product, Range rows, Range panels) {
    const int count = rows.end - rows.first;
    if (count < kLeastOctetRows || !product.octet_squares) {
        return multiply_int8(product, rows, panels);
    }
    for (int panel = panels.first; panel < panels.end; ++panel) {
        (count <= kTileRows ? multiply_tiles<true> : multiply_tiles<false>)(product, rows, panel);
    }
}

constexpr Kernels with_octets(Kernels kernels) {
    kernels.quantize = quantize_with_octets;
    kernels.measure_panel = measure_panel;
    kernels.multiply_int8 = multiply_with_octets;
    return kernels;
}

}  // namespace
}  // namespace specdec
