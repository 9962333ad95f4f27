// The scan of a product-quantized head: table look-ups by byte shuffle, as in "fast scan" (André et al. 2015).
#pragma once

#include "vectors.h"

namespace specdec {
namespace {

using Bytes = Vector<uint8_t, sizeof(Ints)>;
using Words = Vector<uint16_t, 2 * kLanes>;

// Sums the entries of a vector of tokens. `all` adds pairs of bytes as 16-bit words, and wraps around. `odd` adds their
// high bytes alone, so the low bytes' sums are what is left.
template <int Rows>
inline void sum_entries(const ScanRow* rows, const uint8_t* codes, int parts, Words* all, Words* odd) {
    const size_t next_block = code_block_bytes(parts);
    for (size_t first = 0; first < size_t(parts) * kCentroids; first += kPartsInAByteSum * kCentroids) {
        const uint8_t* tables[Rows];
        UNROLL
        for (int row = 0; row < Rows; ++row) {
            tables[row] = opaque(rows[row].entries + first);
        }
        Bytes sums[Rows] = {};
        UNROLL
        for (int part = 0; part < kPartsInAByteSum; ++part) {
            const uint8_t* pair = codes + part / 2 * kCodeBlock;
            if (part % 2 == 0) {
                prefetch(reinterpret_cast<uintptr_t>(pair) + next_block);
            }
            const Ints indices = Ints(load<Bits>(pair) >> part % 2 * 4) & 0x0F0F0F0F;
            UNROLL
            for (int row = 0; row < Rows; ++row) {
                sums[row] += Bytes(look_up(tables[row] + part * kCentroids, indices));
                keep_order(sums[row]);
            }
        }
        codes += kPartsInAByteSum / 2 * kCodeBlock;
        UNROLL
        for (int row = 0; row < Rows; ++row) {
            all[row] += Words(sums[row]);
            odd[row] += Words(sums[row]) >> 8;
        }
    }
}

template <int Rows>
void scan_block(const CodedHead& head, const ScanRow* rows, int block) {
    Floats peaks[Rows];
    UNROLL
    for (int row = 0; row < Rows; ++row) {
        peaks[row] = splat(-INFINITY);
    }
    for (int lane = 0; lane < kBlock; lane += kLanes) {
        Words all[Rows] = {}, odd[Rows] = {};
        sum_entries<Rows>(rows, head.codes + block * code_block_bytes(head.parts) + lane * kQuad, head.parts, all, odd);
        UNROLL
        for (int row = 0; row < Rows; ++row) {
            const ScanRow state = rows[row];
            const Bits even = Bits(all[row] - (odd[row] << 8));
            const Bits sums[kQuad] = {even & 0xFFFF, Bits(odd[row]) & 0xFFFF, even >> 16, Bits(odd[row]) >> 16};
            UNROLL
            for (int byte = 0; byte < kQuad; ++byte) {
                const int token = block * kCodeBlock + byte * kBlock + lane;
                const Floats product = fma(to_floats(Ints(sums[byte])), splat(state.step), splat(state.least));
                const Floats guess = fma(product, load(head.norms + token), load(head.means + token) + state.shift);
                const Floats bound = fma(load(head.errors + token), splat(state.margin), guess);
                store(state.bounds + token, bound);
                peaks[row] = larger(bound, peaks[row]);  // in this order, a peak is never NaN
            }
        }
    }
    UNROLL
    for (int row = 0; row < Rows; ++row) {
        rows[row].block_peaks[block] = reduce<float>(peaks[row], kLarger);
    }
}

void scan(const CodedHead& shared, const ScanRow* rows, int count, Range blocks) {
    const CodedHead head = shared;  // a copy, which no store can change
    in_even_runs<kScanRows>(count, [&](auto run, int first) {
        for (int block = blocks.first; block < blocks.end; ++block) {
            scan_block<run>(head, rows + first, block);
        }
    });
}

void estimate(const CodedHead& head, const ScanRow& shared, float trust, int blocks) {
    const ScanRow state = shared;
    const float half_variance = state.spread * state.spread / 2;
    for (int block = 0; block < blocks; ++block) {
        Floats peaks = splat(-INFINITY);
        for (int token = block * kCodeBlock; token < (block + 1) * kCodeBlock; token += kLanes) {
            const Floats errors = load(head.errors + token);
            const Floats bound = load(state.bounds + token);
            const Floats guess = fma(errors, fma(errors, splat(half_variance), splat(-state.margin)), bound);
            const Floats mean = load(head.means + token) + state.shift;
            const Floats expected = smaller(fma(guess, splat(trust), mean * (1 - trust)), bound);
            store(state.bounds + token, expected);
            peaks = larger(peaks, expected);
        }
        state.block_peaks[block] = reduce<float>(peaks, kLarger);
    }
}

}  // namespace
}  // namespace specdec
