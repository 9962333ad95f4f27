#include "matrices.h"

#include <algorithm>
#include <cstring>

#include "../kernels/vector_types.h"

namespace specdec {
namespace {

constexpr size_t kInputBytesInATask = 128 << 10;  // these stay in a core's own cache as it reads the panels
constexpr int kLeastRowsInATask = 36;             // with fewer, a task would wait for its weights
constexpr size_t kWeightBytesInATask = 32 << 10;
constexpr int kMostRowsSplitByColumns = 64;
constexpr size_t kLeastFloatsToSplit = 4096;

struct ProductSize {
    int rows;
    size_t row_bytes;
    int row_unit;  // a task's rows start at a multiple of this
    int panels;
    size_t panel_bytes;
};

// Calls `multiply(rows, panels)` for each task of a product.
template <class Multiply>
void share_product(Pool& pool, ProductSize size, const Multiply& multiply) {
    const int most_rows = std::max(int(kInputBytesInATask / size.row_bytes), kLeastRowsInATask);
    const int task_rows = round_up(ceil_div(size.rows, ceil_div(size.rows, most_rows)), size.row_unit);
    const int task_panels = std::max(int(kWeightBytesInATask / size.panel_bytes), 1);
    const int across = ceil_div(size.panels, task_panels);
    const int64_t tasks = int64_t(across) * ceil_div(size.rows, task_rows);
    pool.run(int(require_within("a product's size", tasks, 1, INT32_MAX)), [&](int task, int) {
        int row = task / across * task_rows;
        int panel = task % across * task_panels;
        multiply(Range{row, std::min(row + task_rows, size.rows)},
                 Range{panel, std::min(panel + task_panels, size.panels)});
    });
}

const QuantizedGroup* quantize_rows(Pass& pass, Matrix from, const float* factors, int width) {
    const int groups = ceil_div(width, kGroup);
    const int tiles = ceil_div(from.count, kTileRows);
    auto* quantized = pass.machine.quantized.reserve<QuantizedGroup>(first_group(tiles * kTileRows, groups));
    // A task has a whole tile, since a tile's rows share cache lines. Threads have divided a product of few rows by its
    // outputs, so they divide its result in the same way, and each finds its part in its own cache.
    const bool is_split = from.count <= kMostRowsSplitByColumns && size_t(from.count) * width >= kLeastFloatsToSplit;
    const int spans = is_split ? std::min(pass.machine.pool.threads(), ceil_div(groups, 4)) : 1;
    pass.machine.pool.run(spans * tiles, [&](int task, int) {
        const int span = task / tiles;
        const int first_row = task % tiles * kTileRows;
        const int group = groups * span / spans;
        const int start = group * kGroup;
        const int end = std::min(groups * (span + 1) / spans * kGroup, width);
        for (int row = first_row; row < std::min(first_row + kTileRows, from.count); ++row) {
            pass.kernels.quantize(from[row] + start, factors ? factors + start : nullptr, end - start,
                                  quantized + first_group(row, groups) + size_t(group) * kTileRows);
        }
    });
    return quantized;
}

// Packs the weights of kPanel outputs into a panel, by transposing four quads of four outputs at a time. Meanwhile it
// prefetches the `next` outputs' weights.
void pack_panel(const uint8_t* const* outputs, const uint8_t* const* next, int groups, uint8_t* panel) {
    using Quads = Vector<uint32_t, 4>;
    using Halves = Vector<uint64_t, 2>;
    for (int output = 0; output < kPanel; output += 4) {
        const uint8_t* const four[] = {outputs[output], outputs[output + 1], outputs[output + 2], outputs[output + 3]};
        for (int line = 0; line < groups * kGroup; line += kCacheLine) {
            for (int place = 0; place < 4; ++place) {
                __builtin_prefetch(next[output + place] + line, 0, 2);
            }
            for (int input = line; input < line + kCacheLine; input += sizeof(Quads)) {
                Quads in[4];
                for (int place = 0; place < 4; ++place) {
                    std::memcpy(&in[place], four[place] + input, sizeof(Quads));
                }
                const Halves a = Halves(Quads{in[0][0], in[1][0], in[0][1], in[1][1]});
                const Halves b = Halves(Quads{in[2][0], in[3][0], in[2][1], in[3][1]});
                const Halves c = Halves(Quads{in[0][2], in[1][2], in[0][3], in[1][3]});
                const Halves d = Halves(Quads{in[2][2], in[3][2], in[2][3], in[3][3]});
                const Halves out[] = {{a[0], b[0]}, {a[1], b[1]}, {c[0], d[0]}, {c[1], d[1]}};
                uint8_t* to = panel + size_t(input) * kPanel + output * kQuad;
                for (int step = 0; step < 4; ++step) {
                    std::memcpy(to + step * kQuad * kPanel, &out[step], sizeof(Halves));
                }
            }
        }
    }
}

}  // namespace

Int8Weights::Int8Weights(Instruction& in, int inputs, int outputs)
    : Int8Weights(inputs, outputs, in.optional_floats("factors", inputs),
                  in.machine.weights.int8_matrix(in.offset("weights"), inputs, outputs), in.floats("scales", outputs)) {
    measure(in.machine);
}

void Int8Weights::measure(Machine& machine) {
    if (!machine.kernels.measure_panel) {
        return;
    }
    const int groups = ceil_div(inputs_, kGroup);
    const int panels = ceil_div(outputs_, kPanel);
    octet_squares_.resize(size_t(panels) * groups * kOctets);
    machine.pool.run(panels, [&](int panel, int) {
        uint16_t* squares = &octet_squares_[size_t(panel) * groups * kOctets];
        machine.kernels.measure_panel(weights_ + panel * panel_bytes(groups), groups, squares);
    });
}

const QuantizedGroup* Int8Weights::multiply(Pass& pass, Matrix from, Epilogue epilogue) const {
    const int groups = ceil_div(inputs_, kGroup);
    const QuantizedGroup* quantized = quantize_rows(pass, from, factors_, inputs_);
    epilogue.scales = scales_;
    const Int8Product product = {quantized, groups, weights_, octet_squares_.data(), epilogue};
    const ProductSize size = {from.count, size_t(groups) * kGroup, kTileRows, ceil_div(outputs_, kPanel),
                              panel_bytes(groups)};
    share_product(pass.machine.pool, size,
                  [&](Range rows, Range panels) { pass.kernels.multiply_int8(product, rows, panels); });
    return quantized;
}

Int8Rows::Int8Rows(Instruction& in, int inputs, int outputs)
    : inputs_(inputs),
      outputs_(outputs),
      groups_(ceil_div(inputs, kGroup)),
      factors_(in.optional_floats("factors", inputs)),
      bias_(in.optional_floats("bias", outputs)),
      weights_(in.machine.weights.int8_rows(in.offset("weights"), inputs, outputs)),
      scales_(in.floats("scales", outputs)) {}

const QuantizedGroup* Int8Rows::quantize(Pass& pass, Matrix from) const {
    return quantize_rows(pass, from, factors_, inputs_);
}

void Int8Rows::multiply(Pass& pass, const QuantizedGroup* input, Range rows, Matrix to) const {
    const int panels = ceil_div(outputs_, kPanel);
    const size_t bytes = panel_bytes(groups_);
    pass.machine.pool.run(panels, [&](int index, int thread) {
        uint8_t* panel = pass.machine.scratch[thread].reserve<uint8_t>(bytes + groups_ * kOctets * sizeof(uint16_t));
        const int first = index * kPanel;
        const uint8_t* outputs[2 * kPanel];
        for (int place = 0; place < 2 * kPanel; ++place) {
            outputs[place] = weights_of(std::min(first + place, panels * kPanel - 1));
        }
        pack_panel(outputs, outputs + kPanel, groups_, panel);
        const bool is_worth_measuring = pass.kernels.measure_panel && rows.end - rows.first > 2 * kTileRows;
        auto* octet_squares = is_worth_measuring ? reinterpret_cast<uint16_t*>(panel + bytes) : nullptr;
        if (octet_squares) {
            pass.kernels.measure_panel(panel, groups_, octet_squares);
        }
        const float* bias = bias_ ? bias_ + first : nullptr;
        const Epilogue epilogue = {scales_ + first, bias,     Activation::kNone, nullptr, nullptr,
                                   to.data + first, to.stride};
        pass.kernels.multiply_int8({input, groups_, panel, octet_squares, epilogue}, rows, {0, 1});
    });
}

void Int8Rows::score(const Kernels& kernels, const QuantizedGroup* row, Span<const int> outputs, float* results,
                     Memory& scratch) const {
    uint8_t* panel = scratch.reserve<uint8_t>(panel_bytes(groups_));
    for (size_t index = 0; index < outputs.size; ++index) {
        __builtin_prefetch(scales_ + outputs[index], 0, 2);
        __builtin_prefetch(weights_of(outputs[index]), 0, 2);
    }
    for (size_t first = 0; first < outputs.size; first += kPanel) {
        const uint8_t* weights[2 * kPanel];
        float scales[kPanel], bias[kPanel], sums[kPanel];
        for (int place = 0; place < 2 * kPanel; ++place) {
            const int output = outputs[std::min(first + place, outputs.size - 1)];
            weights[place] = weights_of(output);
            if (place < kPanel) {
                scales[place] = scales_[output];
                bias[place] = bias_ ? bias_[output] : 0;
            }
        }
        pack_panel(weights, weights + kPanel, groups_, panel);
        const Epilogue epilogue = {scales, bias, Activation::kNone, nullptr, nullptr, sums, kPanel};
        kernels.multiply_int8({row, groups_, panel, nullptr, epilogue}, {0, 1}, {0, 1});
        std::copy_n(sums, std::min<size_t>(kPanel, outputs.size - first), results + first);
    }
}

FloatWeights::FloatWeights(Instruction& in, int inputs, int outputs)
    : shape_{in.offset("weights"), inputs, outputs, in.float_type("type"), in.flag("transposed")},
      weights_(in.machine.weights.float_matrix(shape_, in.machine.kernels.float_panel)) {}

void FloatWeights::widen_panel(const Kernels& kernels, int panel, float* output) const {
    const int count = shape_.inputs * kernels.float_panel;
    kernels.widen(weights_ + panel * size_t(count) * item_bytes(shape_.type), shape_.type, count, output);
}

FloatProduct FloatWeights::product(Matrix from, const Epilogue& epilogue) const {
    return {from.data, from.stride, shape_.inputs, weights_, shape_.type, epilogue};
}

void FloatWeights::multiply(Pass& pass, Matrix from, const Epilogue& epilogue) const {
    const FloatProduct whole = product(from, epilogue);
    const int panel = pass.kernels.float_panel;
    const size_t inputs = shape_.inputs;
    const ProductSize size = {from.count, inputs * sizeof(float), pass.kernels.float_rows,
                              ceil_div(shape_.outputs, panel), inputs * panel * item_bytes(shape_.type)};
    share_product(pass.machine.pool, size,
                  [&](Range rows, Range panels) { pass.kernels.multiply_floats(whole, rows, panels); });
}

}  // namespace specdec
