// Attention in float32, over keys and values in float16.
#pragma once

#include "functions.h"

namespace specdec {
namespace {

// How many vectors of sums each of `queries` queries can keep in registers.
constexpr int vectors_for(int queries) { return kRegisters == 32 || queries <= 2 ? 4 : 2; }

inline uint16_t* keys_of(const HeadCache& cache, int position) {
    return cache.blocks + position / kBlock * cache.block_stride + position % kBlock;
}

inline uint16_t* value_of(const HeadCache& cache, int position) {
    uint16_t* values = cache.blocks + position / kBlock * cache.block_stride + kBlock * cache.size;
    return values + position % kBlock * round_up(cache.size, kBlock);
}

// A head's part of a row may end anywhere, so up to a vector past it is read.
void store_key_value(const HeadCache& cache, int position, const float* key, const float* value) {
    const float factor = 1 / cache.shrink;
    uint16_t* keys = keys_of(cache, position);
    uint16_t* values = value_of(cache, position);
    for (int index = 0; index < cache.size; index += kLanes) {
        store_halves(values + index, load(value + index) * factor);
        uint16_t halves[kLanes];
        store_halves(halves, load(key + index) * factor);
        for (int lane = 0; lane < smaller(kLanes, cache.size - index); ++lane) {
            keys[(index + lane) * kBlock] = halves[lane];
        }
    }
}

// Computes the scores of Queries queries for Vectors * kLanes keys.
template <int Queries, int Vectors>
inline void score_keys(const Attention& tile, int first_key, float* scores, size_t stride) {
    const uint16_t* keys[Vectors];
    UNROLL
    for (int vector = 0; vector < Vectors; ++vector) {
        keys[vector] = keys_of(tile.cache, first_key + vector * kLanes);
    }
    const size_t next_head = head_block_length(tile.cache.size) * sizeof(uint16_t);
    Floats sums[Queries][Vectors] = {};
    for (int index = 0; index < tile.cache.size; ++index) {
        Floats columns[Vectors];
        UNROLL
        for (int vector = 0; vector < Vectors; ++vector) {
            columns[vector] = load_halves(keys[vector] + index * kBlock);
            if (tile.cold && vector * kLanes % kBlock == 0) {  // a block has about a line for each channel
                prefetch(reinterpret_cast<uintptr_t>(keys[vector]) + next_head + index * kCacheLine);
            }
        }
        UNROLL
        for (int query = 0; query < Queries; ++query) {
            Floats x = splat(tile.queries[query * tile.query_stride + index]);
            UNROLL
            for (int vector = 0; vector < Vectors; ++vector) {
                sums[query][vector] = fma(x, columns[vector], sums[query][vector]);
            }
        }
    }
    const Floats scale = splat(tile.scale * tile.cache.shrink);
    UNROLL
    for (int query = 0; query < Queries; ++query) {
        UNROLL
        for (int vector = 0; vector < Vectors; ++vector) {
            int key = first_key + vector * kLanes;
            Floats bias = tile.bias ? load(tile.bias + key - query) : Floats{};
            store(scores + query * stride + key, fma(sums[query][vector], scale, bias));
        }
    }
}

// Turns scores into weights, and returns their sum.
inline float exponentiate(float* scores, int count) {
    Floats peaks = splat(-INFINITY);
    for (int key = 0; key < count; key += kLanes) {
        peaks = larger(first_lanes(load(scores + key), count - key, -INFINITY), peaks);
    }
    const float peak = reduce<float>(peaks, kLarger);
    return sum(count, [&](int key) {
        Floats weights = exp_negative(load(scores + key) - peak);
        store(scores + key, weights);
        return weights;
    });
}

// Adds the weighted values of some keys to Vectors * kLanes channels of each query's sums.
template <int Queries, int Vectors>
inline void add_values(const HeadCache& cache, Range keys, int channel, const float* weights, size_t stride,
                       float* totals) {
    const int padded = round_up(cache.size, kBlock);
    Floats sums[Queries][Vectors];
    UNROLL
    for (int query = 0; query < Queries; ++query) {
        UNROLL
        for (int vector = 0; vector < Vectors; ++vector) {
            sums[query][vector] = load(totals + query * padded + channel + vector * kLanes);
        }
    }
    for (int key = keys.first; key < keys.end;) {
        const uint16_t* value = value_of(cache, key) + channel;
        for (int end = smaller(round_up(key + 1, kBlock), keys.end); key < end; ++key, value += padded) {
            Floats columns[Vectors];
            UNROLL
            for (int vector = 0; vector < Vectors; ++vector) {
                columns[vector] = load_halves(value + vector * kLanes);
            }
            UNROLL
            for (int query = 0; query < Queries; ++query) {
                Floats weight = splat(weights[query * stride + key]);
                UNROLL
                for (int vector = 0; vector < Vectors; ++vector) {
                    sums[query][vector] = fma(weight, columns[vector], sums[query][vector]);
                }
            }
        }
    }
    UNROLL
    for (int query = 0; query < Queries; ++query) {
        UNROLL
        for (int vector = 0; vector < Vectors; ++vector) {
            store(totals + query * padded + channel + vector * kLanes, sums[query][vector]);
        }
    }
}

template <int Queries>
void mix_values(const HeadCache& cache, Range keys, const float* weights, size_t stride, float* totals) {
    in_even_runs<vectors_for(Queries)>(ceil_div(cache.size, kLanes), [&](auto vectors, int first) {
        add_values<Queries, vectors>(cache, keys, first * kLanes, weights, stride, totals);
    });
}

// Prefetches whole blocks, keys and values, from the block of `first_key` on.
inline void prefetch_blocks(const HeadCache& cache, int first_key, int end_key) {
    for (int key = round_up(first_key, kBlock); key < end_key; key += kBlock) {
        const auto block = reinterpret_cast<uintptr_t>(keys_of(cache, key));
        for (size_t byte = 0; byte < head_block_length(cache.size) * sizeof(uint16_t); byte += kCacheLine) {
            prefetch(block + byte);
        }
    }
}

template <int Queries>
void attend_tile(const Attention& tile) {
    constexpr int kVectors = vectors_for(Queries);
    const int padded = round_up(tile.cache.size, kBlock);
    const int keys = tile.visible + (tile.causal ? Queries - 1 : 0);
    const size_t stride = round_up(keys, kBlock);
    float* totals = tile.scratch;
    float* scores = totals + Queries * padded;

    for (int key = 0; key < keys; key += kVectors * kLanes) {
        if (tile.cold) {
            prefetch_blocks(tile.cache, key, smaller(key + kVectors * kLanes, keys));
        }
        with_constant<kVectors>(ceil_div(keys - key, kLanes),
                                [&](auto vectors) { score_keys<Queries, vectors>(tile, key, scores, stride); });
    }
    float weight_sums[Queries];
    for (int query = 0; query < Queries; ++query) {
        weight_sums[query] = exponentiate(scores + query * stride, tile.visible + (tile.causal ? query : 0));
    }

    std::memset(totals, 0, sizeof(float) * Queries * padded);
    mix_values<Queries>(tile.cache, {0, tile.visible}, scores, stride, totals);
    for (int query = 0; query < Queries; ++query) {
        float* total = totals + query * padded;
        if (tile.causal && query > 0) {  // separately, since a weight of 0 would not hide a later token's NaN
            mix_values<1>(tile.cache, {tile.visible, tile.visible + query}, scores + query * stride, stride, total);
        }
        const float factor = tile.cache.shrink / weight_sums[query];
        float* output = tile.output + query * tile.output_stride;
        for (int index = 0; index < tile.cache.size; ++index) {
            output[index] = total[index] * factor;
        }
    }
}

void attend(const Attention& attention) {
    in_even_runs<kQueryTile>(attention.count, [&](auto queries, int first) {
        Attention tile = attention;
        tile.queries += first * tile.query_stride;
        tile.output += first * tile.output_stride;
        tile.visible += tile.causal ? first : 0;
        tile.bias = tile.bias ? tile.bias - first : nullptr;
        tile.cold = tile.cold && first == 0;
        attend_tile<queries>(tile);
    });
}

}  // namespace
}  // namespace specdec
