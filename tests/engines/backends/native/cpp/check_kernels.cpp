// Compares the kernels named by -DKERNELS with reference.h, and prints a digest of every bit that they gave.
// Arrays are only as large as kernels.h promises, and what pads them is NaN.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <utility>

#include "reference.h"

using namespace specdec;
using reference::Doubles;
using Floats = std::vector<float>;

namespace {

const Kernels& kernels = KERNELS;
std::mt19937 generator(0);
uint64_t digest = 0;

void expect(bool holds, const char* what) {
    if (!holds) {
        std::printf("%s: %s\n", kernels.name, what);
        std::exit(1);
    }
}

void expect_near(float found, double wanted, double tolerance, const char* what) {
    if (!(std::abs(found - wanted) <= tolerance)) {
        std::printf("%.9g, not %.9g\n", found, wanted);
        expect(false, what);
    }
    uint32_t bits;
    std::memcpy(&bits, &found, sizeof bits);
    digest = digest * 1099511628211u + bits;
}

Floats random_row(int width, float size = 1) {
    Floats row(round_up(width, kGroup) + kBlock, NAN);
    for (int index = 0; index < width; ++index) {
        row[index] = (int(generator() % 20001) - 10000) / 10000.0f * size;
    }
    return row;
}

Floats random_rows(int count, int width, float size = 1) {
    Floats rows;
    for (int row = 0; row < count; ++row) {
        Floats one = random_row(width, size);
        rows.insert(rows.end(), one.begin(), one.end());
    }
    return rows;
}

// Quantizes a row, and returns the values that its levels stand for.
Doubles check_quantize(const float* row, const float* factors, int width, QuantizedGroup* groups) {
    kernels.quantize(row, factors, width, groups);
    Doubles rounded;
    for (int index = 0; index < width; ++index) {
        const QuantizedGroup& group = groups[index / kGroup * kTileRows];
        rounded.push_back(double(group.values[index % kGroup]) * group.scale);
        expect_near(float(rounded.back()), row[index] * (factors ? factors[index] : 1), 0.501 * group.scale,
                    "rounding");
    }
    for (int group = 0; group < ceil_div(width, kGroup); ++group) {
        const int8_t* levels = groups[group * kTileRows].values;
        int peak = 0;
        for (int index = 0; index < kGroup; ++index) {
            peak = std::max({peak, std::abs(levels[index]), std::abs(levels[index] + levels[index ^ 1])});
        }
        expect(peak >= kLevels - 1 && peak <= kLevels + 1, "a group's levels");
    }
    return rounded;
}

// `extreme` makes every product as large as it can be, which is what would saturate 16 bits.
void check_product(int rows, int inputs, int outputs, Activation activation, bool extras, bool extreme = false) {
    const int groups = ceil_div(inputs, kGroup);
    const int panels = ceil_div(outputs, kPanel);
    std::vector<uint8_t> packed(panels * panel_bytes(groups), 77);
    std::vector<Doubles> weights(outputs, Doubles(inputs));
    for (int output = 0; output < outputs; ++output) {
        for (int input = 0; input < inputs; ++input) {
            int weight = extreme ? (output % 2 ? 127 : -128) : int(generator() % 256) - 128;
            weights[output][input] = weight;
            packed[output / kPanel * panel_bytes(groups) + (input / kQuad * kPanel + output % kPanel) * kQuad +
                   input % kQuad] = uint8_t(weight + kWeightOffset);
        }
    }
    const Floats factors = random_row(inputs, 2), scales = random_row(outputs, 0.01f), bias = random_row(outputs);
    const Floats multiplier = random_rows(rows, outputs), addend = random_rows(rows, outputs);
    std::vector<QuantizedGroup> quantized(first_group(round_up(rows, kTileRows), groups));
    std::vector<Doubles> rounded;
    for (int row = 0; row < rows; ++row) {
        Floats x = random_row(inputs);
        if (extreme) {
            std::fill_n(x.begin(), inputs, row % 2 ? 1.0f : -1.0f);
        }
        const float* by = extras ? factors.data() : nullptr;
        rounded.push_back(check_quantize(x.data(), by, inputs, &quantized[first_group(row, groups)]));
    }

    Floats found(addend.size());
    const size_t stride = scales.size();
    auto optional = [&](const Floats& floats) { return extras ? floats.data() : nullptr; };
    const Product product = {quantized.data(), groups,     packed.data(),        scales.data(),
                             optional(bias),   activation, optional(multiplier), optional(addend),
                             found.data(),     stride};
    const int split = rows > 2 * kTileRows ? kTileRows : 0;  // as threads would share it
    for (Range some : {Range{0, split}, Range{split, rows}}) {
        if (some.first < some.end) {
            kernels.multiply(product, some, {0, panels / 2});
            kernels.multiply(product, some, {panels / 2, panels});
        }
    }
    for (int row = 0; row < rows; ++row) {
        for (int output = 0; output < outputs; ++output) {
            double sum = reference::dot(rounded[row], weights[output]) * scales[output] + (extras ? bias[output] : 0);
            double wanted = reference::activate(activation, sum);
            size_t at = row * stride + output;
            wanted = extras ? wanted * multiplier[at] + addend[at] : wanted;
            expect_near(found[at], wanted, 1e-5 * (1 + std::abs(sum)), "a product");
        }
    }
}

void check_attention(int count, int visible, int size, bool causal, float shrink) {
    constexpr uint16_t kHalfNan = 0x7e00;
    const int length = visible + (causal ? count - 1 : 0);
    const size_t block_stride = head_block_length(size) + kBlock;
    std::vector<uint16_t> blocks(ceil_div(length, kBlock) * block_stride - kBlock, kHalfNan);
    const HeadCache cache = {blocks.data(), block_stride, size, shrink};
    std::vector<Doubles> keys, values;
    for (int position = 0; position < length; ++position) {
        Floats key = random_row(size, shrink), value = random_row(size, shrink);
        if (causal && count > 1 && position == length - 1) {
            key[0] = value[0] = NAN;  // which only the last query may notice
        }
        kernels.store(cache, position, key.data(), value.data());
        keys.emplace_back();
        values.emplace_back();
        for (int index = 0; index < size; ++index) {
            keys.back().push_back(reference::half_precision(key[index] / shrink) * shrink);
            values.back().push_back(reference::half_precision(value[index] / shrink) * shrink);
        }
    }

    const Floats queries = random_rows(count, size), line = random_row(count + length, 3);
    const size_t stride = queries.size() / count;
    const float* bias = size % 16 ? nullptr : line.data() + count;
    const float scale = 0.7f / shrink;
    Floats found(count * size), scratch(attention_scratch(length, size), NAN);
    kernels.attend({cache, queries.data(), stride, count, scale, visible, causal, bias, causal, found.data(),
                    size_t(size), scratch.data()});
    for (int query = 0; query < count; ++query) {
        Doubles x(&queries[query * stride], &queries[query * stride] + size);
        Doubles wanted =
            reference::attend(x, keys, values, visible + (causal ? query : 0), scale, bias ? bias - query : nullptr);
        for (int index = 0; index < size; ++index) {
            if (std::isnan(wanted[index])) {
                expect(std::isnan(found[query * size + index]), "attention to a NaN");
            } else {
                expect_near(found[query * size + index], wanted[index], 1e-5 * shrink, "attention");
            }
        }
    }
}

// With `flat`, every weight and value is at its highest level, which is where a sum would overflow.
void check_long_attention(int length, int size, bool flat) {
    Floats rows = random_rows(length, 3 * size);
    const size_t stride = rows.size() / length;
    std::vector<Doubles> keys, values;
    for (int position = 0; position < length; ++position) {
        float* row = &rows[position * stride];
        if (flat) {
            std::fill_n(row, 3 * size, 1.0f);
        }
        keys.emplace_back(row + size, row + 2 * size);
        values.emplace_back(row + 2 * size, row + 3 * size);
    }
    const Range queries = {length / 3, std::min(length / 3 + 8, length)};
    const float scale = 8 / std::sqrt(float(size));
    Floats found(length * size);
    std::vector<int32_t> scratch(long_attention_scratch(length, size), -1);
    const LongAttention attention = {&rows[0], &rows[size], &rows[2 * size], stride,       length,
                                     size,     scale,       found.data(),    size_t(size), scratch.data()};
    kernels.attend_long(attention, queries);
    for (int query = queries.first; query < queries.end; ++query) {
        Doubles x(&rows[query * stride], &rows[query * stride] + size);
        Doubles wanted = reference::attend(x, keys, values, length, scale, nullptr);
        for (int index = 0; index < size; ++index) {
            expect_near(found[query * size + index], wanted[index], 3e-3, "long attention");
        }
    }
    for (int part = 0; part < 3; ++part) {  // a query, a key and a value
        float& poisoned = rows[queries.first * stride + part * size];
        const float healthy = std::exchange(poisoned, part == 1 ? INFINITY : NAN);
        kernels.attend_long(attention, queries);
        expect(!std::isfinite(found[queries.first * size]), "an overflow in long attention");
        poisoned = healthy;
    }
}

void check_rows(int width) {
    const Floats row = random_row(width, 40), weight = random_row(width), bias = random_row(width);
    const Doubles x(row.begin(), row.begin() + width);
    Floats found(row.size());
    for (const float* shift : {bias.data(), static_cast<const float*>(nullptr)}) {
        kernels.normalize({weight.data(), shift, 0.1f}, row.data(), width, found.data());
        Doubles wanted = reference::normalize(x, weight.data(), shift, 0.1);
        for (int index = 0; index < width; ++index) {
            expect_near(found[index], wanted[index], 1e-5, "a norm");
        }
    }
    Doubles other(weight.begin(), weight.begin() + width);
    expect_near(kernels.dot(row.data(), weight.data(), width), reference::dot(x, other), 1e-3, "a dot product");

    const auto largest = std::max_element(row.begin(), row.begin() + width);
    double total = 0;
    for (double value : x) {
        total += std::exp(value - *largest);
    }
    expect_near(kernels.sum_exp(row.data(), width, *largest), total, 1e-5 * total, "a sum of exponentials");
    expect(kernels.find_above(row.data(), {0, width}, *largest) == width, "finding nothing");
    expect(kernels.find_above(row.data(), {0, width + 1}, *largest) == width, "finding a NaN");
    expect(kernels.find_above(row.data(), {0, width}, *largest - 1e-3f) == largest - row.begin(), "finding the best");

    std::vector<int8_t> bytes(round_up(width, kBlock));
    std::generate(bytes.begin(), bytes.end(), [] { return int8_t(generator()); });
    kernels.dequantize(bytes.data(), 0.5f, width, found.data());
    for (int index = 0; index < width; ++index) {
        expect_near(found[index], bytes[index] / 2.0, 0, "dequantizing");
    }
}

void check_that_overflow_shows() {
    for (float poison : {NAN, INFINITY, -INFINITY}) {
        Floats row = random_row(kGroup);
        row[37] = poison;
        QuantizedGroup group;
        kernels.quantize(row.data(), nullptr, kGroup, &group);
        expect(!std::isfinite(group.scale), "quantizing an overflow");
    }
}

}  // namespace

int main() {
    constexpr int kActivations = int(Activation::kSilu) + 1;
    for (int rows = 1; rows <= 2 * kTileRows + 3; ++rows) {
        check_product(rows, 1 + rows * 37 % 200, 1 + rows * 23 % 100, Activation(rows % kActivations), rows % 2);
    }
    check_product(2, 256, 32, Activation::kNone, false, true);
    for (int size : {5, 16, 24, 64, 80}) {
        for (int count = 1; count <= 2 * kQueryTile + 1; ++count) {
            check_attention(count, 1 + count * size * 7 % 150, size, count % 2 == size % 3 % 2,
                            count % 4 ? 1 : 1 << 20);
        }
        check_attention(1, 1, size, true, 1);
        for (int length : {1, 17, 32, 270}) {
            check_long_attention(length, size, false);
        }
        check_long_attention(140, size, true);
    }
    for (int width : {1, 7, 16, 33, 64, 100, 1024}) {
        check_rows(width);
    }
    check_that_overflow_shows();
    std::printf("%016llx\n", static_cast<unsigned long long>(digest));
}
