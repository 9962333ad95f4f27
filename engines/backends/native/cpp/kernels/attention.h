// Attention in float32, over keys and values in float32 or float16.
#pragma once

#include "functions.h"

namespace specdec {
namespace {

// The tiles of a group of queries take turns on this many keys or values, which stay in the L1 cache meanwhile.
constexpr int kKeysInATurn = 4 * kBlock;

// How many vectors of sums each of `queries` queries can keep in registers.
constexpr int vectors_for(int queries) { return kRegisters == 32 || queries <= 2 ? 4 : 2; }

template <FloatType Type>
inline uint8_t* keys_of(const HeadCache& cache, int position) {
    return cache.keys + position / kBlock * cache.block_stride + position % kBlock * item_bytes(Type);
}

template <FloatType Type>
inline uint8_t* value_of(const HeadCache& cache, int position) {
    const size_t index = position % kBlock * round_up(cache.size, kBlock);
    return cache.values + position / kBlock * cache.block_stride + index * item_bytes(Type);
}

inline intptr_t distance(const uint8_t* from, const uint8_t* to) { return intptr_t(to) - intptr_t(from); }

template <FloatType Type>
inline void store_as(uint8_t* to, Floats x) {
    if constexpr (Type == FloatType::kFloat16) {
        store_halves(reinterpret_cast<uint16_t*>(to), x);
    } else {
        std::memcpy(to, &x, sizeof x);
    }
}

// A head's part of a row may end anywhere, so up to a vector past it is read.
template <FloatType Type>
void store_position(const HeadCache& cache, int position, const float* key, const float* value) {
    constexpr size_t kItem = item_bytes(Type);
    const float factor = 1 / cache.shrink;
    const int size = cache.size;
    uint8_t* keys = keys_of<Type>(cache, position);
    uint8_t* values = value_of<Type>(cache, position);
    for (int index = 0; index < size; index += kLanes) {
        store_as<Type>(values + index * kItem, load(value + index) * factor);
        alignas(Floats) uint8_t items[kLanes * kItem];
        store_as<Type>(items, load(key + index) * factor);
        for (int lane = 0; lane < smaller(kLanes, size - index); ++lane) {
            std::memcpy(keys + (index + lane) * kBlock * kItem, items + lane * kItem, kItem);
        }
    }
}

void store_key_value(const HeadCache& cache, int position, const float* key, const float* value) {
    if (cache.type == FloatType::kFloat16) {
        store_position<FloatType::kFloat16>(cache, position, key, value);
    } else {
        store_position<FloatType::kFloat32>(cache, position, key, value);
    }
}

// Computes the scores of Queries queries, from `first_query` on, for Vectors * kLanes keys. It prefetches what lies
// `ahead` bytes after each key.
template <FloatType Type, int Queries, int Vectors>
inline void score_keys(const Attention& group, int first_query, int first_key, intptr_t ahead, float* scores,
                       size_t stride) {
    const uint8_t* keys[Vectors];
    UNROLL
    for (int vector = 0; vector < Vectors; ++vector) {
        keys[vector] = keys_of<Type>(group.cache, first_key + vector * kLanes);
    }
    const float* queries = group.queries + first_query * group.query_stride;
    Floats sums[Queries][Vectors] = {};
    for (int index = 0; index < group.cache.size; ++index) {
        Floats columns[Vectors];
        UNROLL
        for (int vector = 0; vector < Vectors; ++vector) {
            const uint8_t* channel = keys[vector] + index * kBlock * item_bytes(Type);
            columns[vector] = load_as<Type>(channel);
            if (vector * kLanes % kBlock == 0) {
                prefetch(reinterpret_cast<uintptr_t>(channel) + ahead);
            }
        }
        UNROLL
        for (int query = 0; query < Queries; ++query) {
            Floats x = splat(queries[query * group.query_stride + index]);
            UNROLL
            for (int vector = 0; vector < Vectors; ++vector) {
                sums[query][vector] = fma(x, columns[vector], sums[query][vector]);
            }
        }
    }
    const Floats scale = splat(group.scale * group.cache.shrink);
    const float* biases = group.bias;
    UNROLL
    for (int query = 0; query < Queries; ++query) {
        UNROLL
        for (int vector = 0; vector < Vectors; ++vector) {
            int key = first_key + vector * kLanes;
            Floats bias = biases ? load(biases + key - first_query - query) : Floats{};
            store(scores + (first_query + query) * stride + key, fma(sums[query][vector], scale, bias));
        }
    }
}

// Turns scores into weights, and returns their sum.
inline float exponentiate(float* scores, int count) {
    const float peak = largest_score(scores, count);
    return sum(count, [&](int index) {
        Floats weights = exp_negative(load(scores + index) - peak);
        store(scores + index, weights);
        return weights;
    });
}

// Adds the weighted values of some keys to Vectors * kLanes channels of each query's sums. It prefetches
// an equal share of the block that lies `ahead` bytes after each block, in the order of its bytes.
template <FloatType Type, int Queries, int Vectors>
__attribute__((noinline)) void add_values(const HeadCache& cache, Range keys, int channel, intptr_t ahead,
                                          const float* weights, size_t stride, float* totals) {
    constexpr size_t kItem = item_bytes(Type);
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
        const uint8_t* value = value_of<Type>(cache, key) + channel * kItem;
        uintptr_t next = reinterpret_cast<uintptr_t>(value_of<Type>(cache, key)) + ahead + channel * kBlock * kItem;
        for (int end = smaller(round_up(key + 1, kBlock), keys.end); key < end; ++key, value += padded * kItem) {
            Floats columns[Vectors];
            UNROLL
            for (int vector = 0; vector < Vectors; ++vector) {
                columns[vector] = load_as<Type>(value + vector * kLanes * kItem);
                if (vector * kLanes * kItem % kCacheLine == 0) {
                    prefetch(next + vector * kLanes * kItem);
                }
            }
            next += Vectors * kLanes * kItem;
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

template <FloatType Type, int Queries>
__attribute__((noinline)) void score_tile(const Attention& group, int first_query, Range keys, intptr_t ahead,
                                          float* scores, size_t stride) {
    constexpr int kVectors = vectors_for(Queries);
    for (int key = keys.first; key < keys.end; key += kVectors * kLanes) {
        with_constant<kVectors>(ceil_div(keys.end - key, kLanes), [&](auto vectors) {
            score_keys<Type, Queries, vectors>(group, first_query, key, ahead, scores, stride);
        });
    }
}

template <FloatType Type, int Queries>
inline void mix_values(const HeadCache& cache, Range keys, intptr_t ahead, const float* weights, size_t stride,
                       float* totals) {
    in_even_runs<vectors_for(Queries)>(ceil_div(cache.size, kLanes), [&](auto vectors, int first) {
        add_values<Type, Queries, vectors>(cache, keys, first * kLanes, ahead, weights, stride, totals);
    });
}

// The keys are read in turns, and then the values. Each turn prefetches what the next will read, and the last
// prefetches the keys of `next_head`, which is an offset in bytes.
template <FloatType Type>
void attend_group(const Attention& group, intptr_t next_head) {
    const HeadCache& cache = group.cache;
    const int padded = round_up(cache.size, kBlock);
    const int keys = group.visible + (group.causal ? group.count - 1 : 0);
    const size_t stride = round_up(keys, kBlock);
    float* totals = group.scratch;
    float* scores = totals + group.count * padded;
    const intptr_t turn_bytes = kKeysInATurn / kBlock * cache.block_stride;
    const intptr_t to_values = distance(cache.keys, cache.values);

    for (int key = 0; key < keys; key += kKeysInATurn) {
        const Range turn = {key, smaller(key + kKeysInATurn, keys)};
        const intptr_t ahead = turn.end < keys ? turn_bytes : to_values - key / kKeysInATurn * turn_bytes;
        in_even_runs<kQueryTile>(group.count, [&](auto queries, int first) {
            score_tile<Type, queries>(group, first, turn, ahead, scores, stride);
        });
    }
    float weight_sums[kQueryGroup];
    for (int query = 0; query < group.count; ++query) {
        weight_sums[query] = exponentiate(scores + query * stride, group.visible + (group.causal ? query : 0));
    }

    std::memset(totals, 0, sizeof(float) * group.count * padded);
    for (int key = 0; key < group.visible; key += kKeysInATurn) {
        const Range turn = {key, smaller(key + kKeysInATurn, group.visible)};
        const intptr_t ahead =
            turn.end < group.visible ? turn_bytes : next_head - to_values - key / kKeysInATurn * turn_bytes;
        in_even_runs<kQueryTile>(group.count, [&](auto queries, int first) {
            mix_values<Type, queries>(cache, turn, ahead, scores + first * stride, stride, totals + first * padded);
        });
    }
    for (int query = 0; query < group.count; ++query) {
        float* total = totals + query * padded;
        if (group.causal && query > 0) {  // separately, since a weight of 0 would not hide a later token's NaN
            mix_values<Type, 1>(cache, {group.visible, group.visible + query}, 0, scores + query * stride, stride,
                                total);
        }
        const float factor = cache.shrink / weight_sums[query];
        float* output = group.output + query * group.output_stride;
        for (int index = 0; index < cache.size; ++index) {
            output[index] = total[index] * factor;
        }
    }
}

void attend(const Attention& attention) {
    for (int first = 0; first < attention.count; first += kQueryGroup) {
        Attention group = attention;
        group.count = smaller(kQueryGroup, attention.count - first);
        group.queries += first * group.query_stride;
        group.output += first * group.output_stride;
        group.visible += group.causal ? first : 0;
        group.bias = group.bias ? group.bias - first : nullptr;
        const bool moves_on = attention.prefetch_next && first + group.count == attention.count;
        const intptr_t next_head = moves_on ? 2 * distance(group.cache.keys, group.cache.values) : 0;
        if (group.cache.type == FloatType::kFloat16) {
            attend_group<FloatType::kFloat16>(group, next_head);
        } else {
            attend_group<FloatType::kFloat32>(group, next_head);
        }
    }
}

}  // namespace
}  // namespace specdec
