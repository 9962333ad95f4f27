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
constexpr FloatType kTypes[] = {FloatType::kFloat32, FloatType::kFloat16, FloatType::kBfloat16};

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

// A product's epilogue, with random operands.
struct Outputs {
    const Floats scales, bias, multiplier, addend;
    Floats values;
    const bool extras;
    const Epilogue epilogue;

    Outputs(int rows, int width, Activation activation, bool extras, bool scaled)
        : scales(random_row(width, 0.01f)),
          bias(random_row(width)),
          multiplier(random_rows(rows, width)),
          addend(random_rows(rows, width)),
          values(addend.size()),
          extras(extras),
          epilogue{scaled ? scales.data() : nullptr,
                   optional(bias),
                   activation,
                   optional(multiplier),
                   optional(addend),
                   values.data(),
                   bias.size()} {}

    const float* optional(const Floats& floats) const { return extras ? floats.data() : nullptr; }

    void check(const std::vector<Doubles>& rows, const std::vector<Doubles>& weights) const {
        for (size_t row = 0; row < rows.size(); ++row) {
            for (size_t output = 0; output < weights.size(); ++output) {
                double sum = reference::dot(rows[row], weights[output]) * (epilogue.scales ? scales[output] : 1);
                sum += extras ? bias[output] : 0;
                double wanted = reference::activate(epilogue.activation, sum);
                size_t at = row * epilogue.stride + output;
                wanted = extras ? wanted * multiplier[at] + addend[at] : wanted;
                expect_near(values[at], wanted, (epilogue.scales ? 1e-5 : 2e-6) * (1 + std::abs(sum)), "a product");
            }
        }
    }
};

// Splits a product as threads would share it.
template <class Multiply>
void in_tasks(int rows, int panels, Multiply multiply) {
    const int split = rows > 2 * kTileRows ? kTileRows : 0;
    for (Range some : {Range{0, split}, Range{split, rows}}) {
        if (some.first < some.end) {
            multiply(some, Range{0, panels / 2});
            multiply(some, Range{panels / 2, panels});
        }
    }
}

// With `extreme` above 0, all activations are as large as they can be, and the weights of the last panel's last group
// are about `extreme`. That is what would overflow 16 bits. Other weights are then small. Without it the weights are
// random, and each panel's are half as large as those of the one before.
void check_int8_product(int rows, int inputs, int outputs, Activation activation, bool extras, int extreme = 0) {
    const int groups = ceil_div(inputs, kGroup);
    const int panels = ceil_div(outputs, kPanel);
    std::vector<uint8_t> packed(panels * panel_bytes(groups), 77);
    std::vector<Doubles> weights(outputs, Doubles(inputs));
    for (int output = 0; output < outputs; ++output) {
        for (int input = 0; input < inputs; ++input) {
            const int random = (int(generator() % 256) - 128) / (1 << output / kPanel % 4);
            const bool is_last = output / kPanel == panels - 1 && input / kGroup == groups - 1;
            const int weight = !extreme ? random : !is_last ? random / 8 : output % 2 ? extreme : -extreme - 1;
            weights[output][input] = weight;
            packed[output / kPanel * panel_bytes(groups) + (input / kQuad * kPanel + output % kPanel) * kQuad +
                   input % kQuad] = uint8_t(weight + kWeightOffset);
        }
    }
    const Floats factors = random_row(inputs, 2);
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

    Outputs found(rows, outputs, activation, extras, /*scaled=*/true);
    std::vector<uint16_t> squares(panels * groups * kOctets);
    for (int panel = 0; kernels.measure_panel && panel < panels; ++panel) {
        kernels.measure_panel(&packed[panel * panel_bytes(groups)], groups, &squares[panel * groups * kOctets]);
    }
    const Int8Product product = {quantized.data(), groups, packed.data(), squares.data(), found.epilogue};
    in_tasks(rows, panels, [&](Range some, Range others) { kernels.multiply_int8(product, some, others); });
    found.check(rounded, weights);
}

// Returns the bits of a value that `type` holds exactly.
uint32_t bits_in(FloatType type, float value) {
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    if (type == FloatType::kFloat16) {
        int exponent;
        std::frexp(value, &exponent);
        exponent = value == 0 ? -13 : std::max(exponent, -13);
        return (bits >> 31 << 15) + ((exponent + 13) << 10) + uint32_t(std::ldexp(std::abs(value), 11 - exponent));
    }
    return type == FloatType::kBfloat16 ? bits >> 16 : bits;
}

// Returns a value that uses every bit of `type`. Some are zero, and some are subnormal in float16.
float random_in(FloatType type) {
    const int bits = type == FloatType::kFloat32 ? 24 : type == FloatType::kFloat16 ? 11 : 8;
    const int steps = int(generator() % (2 << bits)) - (1 << bits);
    const int kind = generator() % 16;
    return kind == 0 ? 0 : std::ldexp(float(steps), kind == 1 ? -24 : -bits - 2);
}

void put(std::vector<uint8_t>& items, size_t index, FloatType type, float value) {
    const uint32_t bits = bits_in(type, value);
    std::memcpy(&items[index * item_bytes(type)], &bits, item_bytes(type));
}

void check_float_product(int rows, int inputs, int outputs, FloatType type, Activation activation, bool extras) {
    const int panel = kernels.float_panel;
    const int panels = ceil_div(outputs, panel);
    std::vector<uint8_t> packed(size_t(panels) * inputs * panel * item_bytes(type), 0xff);
    std::vector<Doubles> weights(outputs);
    for (int output = 0; output < outputs; ++output) {
        for (int input = 0; input < inputs; ++input) {
            weights[output].push_back(random_in(type));
            put(packed, (output / panel * inputs + input) * panel + output % panel, type,
                float(weights[output][input]));
        }
    }
    const Floats x = random_rows(rows, inputs);
    const size_t stride = x.size() / rows;
    std::vector<Doubles> wanted;
    for (int row = 0; row < rows; ++row) {
        wanted.emplace_back(&x[row * stride], &x[row * stride] + inputs);
    }

    Outputs found(rows, outputs, activation, extras, /*scaled=*/false);
    const FloatProduct product = {x.data(), stride, inputs, packed.data(), type, found.epilogue};
    in_tasks(rows, panels, [&](Range some, Range others) { kernels.multiply_floats(product, some, others); });
    found.check(wanted, weights);
}

void check_attention(int count, int visible, int size, bool causal, FloatType type, float shrink) {
    const int length = visible + (causal ? count - 1 : 0);
    const size_t block_stride = head_block_bytes(size, type) + kCacheLine;
    std::vector<uint8_t> key_blocks(ceil_div(length, kBlock) * block_stride - kCacheLine, 0xff);  // NaN in both types
    std::vector<uint8_t> value_blocks = key_blocks;
    const HeadCache cache = {key_blocks.data(), value_blocks.data(), block_stride, size, type, shrink};
    auto stored = [&](float x) {
        return type == FloatType::kFloat16 ? reference::half_precision(x / shrink) * shrink : x;
    };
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
            keys.back().push_back(stored(key[index]));
            values.back().push_back(stored(value[index]));
        }
    }

    const Floats queries = random_rows(count, size), line = random_row(count + length, 3);
    const size_t stride = queries.size() / count;
    const float* bias = size % 16 ? nullptr : line.data() + count;
    const float scale = 0.7f / shrink;
    Floats found(count * size), scratch(attention_scratch(count, length, size), NAN);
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

// In a flat head every query, key and value is at its highest level, which is where a sum would overflow. Only its
// first key and value are negative, so that wrong weights would show. A peaked head is the opposite: all keys but the
// first are negative, and get no weight.
enum class Head { kRandom, kFlat, kPeaked };

void check_byte_attention(int count, int length, int size, Head head) {
    const FloatType type = FloatType::kScaledBytes;
    const size_t block_stride = head_block_bytes(size, type) + kCacheLine;
    std::vector<uint8_t> key_blocks(ceil_div(length, kBlock) * block_stride - kCacheLine, 0xff);  // a scale of NaN
    std::vector<uint8_t> value_blocks = key_blocks;
    const HeadCache cache = {key_blocks.data(), value_blocks.data(), block_stride, size, type, 1};
    auto new_row = [&](float largest, bool is_negative = false) {
        Floats row = random_row(size, largest);
        std::fill_n(row.begin(), head == Head::kRandom ? 0 : size, is_negative ? -1.0f : 1.0f);
        return row;
    };
    auto stored = [&](const Floats& row) {
        float peak = 1e-30f;
        for (int index = 0; index < size; ++index) {
            peak = std::max(peak, std::abs(row[index]));
        }
        const float step = peak / kLevels;
        Doubles rounded;
        for (int index = 0; index < size; ++index) {
            rounded.push_back(double(std::nearbyint(row[index] * (1 / step))) * step);
        }
        return rounded;
    };
    std::vector<Doubles> keys, values;
    for (int position = length; position % kBlock != 0 && count % 2 == 0; ++position) {
        const Floats stale = random_row(size, 1000);  // as a longer source leaves in its slot
        kernels.store_scaled(cache, position, stale.data(), stale.data());
    }
    for (int position = 0; position < length; ++position) {
        const bool is_negative = (position == 0) == (head == Head::kFlat);
        const Floats key = new_row(1.0f / (1 + position % 2), is_negative);
        const Floats value = new_row(position % 3 / 2.0f, is_negative);
        kernels.store_scaled(cache, position, key.data(), value.data());
        keys.push_back(stored(key));
        values.push_back(stored(value));
    }
    Floats queries;
    for (int query = 0; query < count; ++query) {
        const Floats row = new_row(1);
        queries.insert(queries.end(), row.begin(), row.end());
    }

    const size_t stride = queries.size() / count;
    const float scale = 8 / std::sqrt(float(size));
    auto attend = [&](int first, int some) {
        Floats found(some * size), scratch(byte_attention_scratch(length, size), NAN);
        kernels.attend_scaled({cache, &queries[first * stride], stride, some, scale, length, false, nullptr, true,
                               found.data(), size_t(size), scratch.data()});
        return found;
    };
    const Floats found = attend(0, count);
    for (int query = 0; query < count; ++query) {
        Doubles x(&queries[query * stride], &queries[query * stride] + size);
        const Doubles wanted = reference::attend(x, keys, values, length, scale, nullptr);
        const Floats alone = attend(query, 1);
        for (int index = 0; index < size; ++index) {
            expect_near(found[query * size + index], wanted[index], head == Head::kRandom ? 1e-3 : 1e-4,
                        "attention to bytes");
            expect(found[query * size + index] == alone[index], "attention to bytes, for a query alone");
        }
    }
    for (float poison : {NAN, INFINITY}) {
        for (int part = 0; part < 3; ++part) {  // a query, a key and a value
            Floats key = new_row(1), value = new_row(1);
            queries[0] = 1;
            (part == 0 ? queries : part == 1 ? key : value)[0] = poison;
            kernels.store_scaled(cache, length - 1, key.data(), value.data());
            expect(!std::isfinite(attend(0, 1)[0]), "an overflow in attention to bytes");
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
    for (FloatType type : kTypes) {
        std::vector<uint8_t> items(round_up(width, kBlock) * item_bytes(type));
        Floats wanted;
        for (int index = 0; index < width; ++index) {
            wanted.push_back(random_in(type));
            put(items, index, type, wanted.back());
        }
        kernels.widen(items.data(), type, width, found.data());
        for (int index = 0; index < width; ++index) {
            expect_near(found[index], wanted[index], 0, "widening");
        }
    }
}

// With `largest`, every entry is as large as it can be, which is what would overflow the sums.
void check_scan(int count, int parts, bool largest) {
    constexpr int kBlocks = 3, kTokens = kBlocks * kCodeBlock;
    constexpr float kTrust = 0.7f;
    std::vector<uint8_t> codes(kBlocks * code_block_bytes(parts));
    std::generate(codes.begin(), codes.end(), generator);
    const Floats norms = random_row(kTokens), means = random_row(kTokens), errors = random_row(kTokens);
    const CodedHead head = {codes.data(), parts, norms.data(), means.data(), errors.data()};
    std::vector<uint8_t> entries(count * parts * kCentroids);
    std::generate(entries.begin(), entries.end(),
                  [&] { return largest ? 2 * kEntryLevels : generator() % (2 * kEntryLevels + 1); });
    Floats bounds(count * kTokens), peaks(count * kBlocks);
    std::vector<ScanRow> rows;
    for (int row = 0; row < count; ++row) {
        rows.push_back({&entries[row * parts * kCentroids], 0.25f / parts, -2, float(row), 0.5f, 2.5f,
                        &bounds[row * kTokens], &peaks[row * kBlocks]});
    }
    kernels.scan(head, rows.data(), count, {0, 1});
    kernels.scan(head, rows.data(), count, {1, kBlocks});

    for (const ScanRow& row : rows) {
        auto expect_row = [&](const Doubles& wanted, const char* what) {
            for (int token = 0; token < kTokens; ++token) {
                expect_near(row.bounds[token], wanted[token], 1e-5, what);
            }
            for (int block = 0; block < kBlocks; ++block) {
                const float* first = row.bounds + block * kCodeBlock;
                expect(row.block_peaks[block] == *std::max_element(first, first + kCodeBlock), "a block's peak");
            }
        };
        Doubles wanted_bounds, estimates;
        for (int token = 0; token < kTokens; ++token) {
            const uint8_t* own = &codes[token / kCodeBlock * code_block_bytes(parts)];
            own += token % kBlock * kQuad + token % kCodeBlock / kBlock;
            double sum = 0;
            for (int part = 0; part < parts; ++part) {
                sum += row.entries[part * kCentroids + (own[part / 2 * kCodeBlock] >> part % 2 * 4 & 15)];
            }
            const double varying = (sum * row.step + row.least) * norms[token];
            const double mean = double(means[token]) + row.shift, deviation = errors[token] * row.spread;
            wanted_bounds.push_back(varying + mean + errors[token] * row.margin);
            estimates.push_back(std::min(mean + kTrust * (varying + deviation * deviation / 2), wanted_bounds.back()));
        }
        expect_row(wanted_bounds, "a bound");
        kernels.estimate(head, row, kTrust, kBlocks);
        expect_row(estimates, "an estimate");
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
        const int inputs = 1 + rows * 37 % 200, outputs = 1 + rows * 23 % 100;
        check_int8_product(rows, inputs, outputs, Activation(rows % kActivations), rows % 2);
        for (FloatType type : kTypes) {
            check_float_product(rows, inputs, outputs, type, Activation(rows % kActivations), rows % 3);
        }
    }
    check_int8_product(2, 256, 32, Activation::kNone, false, 127);
    check_int8_product(45, 200, 128, Activation::kGelu, true);
    for (int extreme : {60, 61, 62, 63, 64, 65, 66, 127}) {  // eight such products fit in 16 bits up to about 63
        for (int rows : {3, 5, 2 * kTileRows}) {
            check_int8_product(rows, 128, 64, Activation::kNone, false, extreme);
        }
    }
    for (int rows = 1; rows <= 2 * kScanRows + 1; ++rows) {
        check_scan(rows, rows * kPartsInAByteSum, false);
    }
    check_scan(1, kMostParts, true);
    check_byte_attention(2, 1, 64, Head::kRandom);
    check_byte_attention(2, 600, 64, Head::kFlat);
    check_byte_attention(1, 20, 600, Head::kFlat);
    check_byte_attention(1, 1500, 64, Head::kPeaked);
    for (int size : {5, 16, 24, 64, 80}) {
        for (int count = 1; count <= 2 * kQueryTile + 1; ++count) {
            const int visible = 1 + count * size * 7 % 150;
            const bool causal = count % 2 == size % 3 % 2;
            check_attention(count, visible, size, causal, FloatType::kFloat16, count % 4 ? 1 : 1 << 20);
            check_attention(count, visible, size, !causal, FloatType::kFloat32, 1);
            check_byte_attention(count, 2 * visible - count % 2, size, Head::kRandom);
        }
        for (FloatType type : {FloatType::kFloat16, FloatType::kFloat32}) {
            check_attention(1, 1, size, true, type, 1);
            check_attention(kQueryGroup + 2, 70, size, size > 20, type, 1);
        }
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
