#include "matrices.h"

#include <algorithm>

namespace specdec {
namespace {

constexpr size_t kInputBytesInATask = 128 << 10;  // these stay in a core's own cache as it reads the panels
constexpr int kLeastRowsInATask = 36;             // with fewer, a task would wait for its weights
constexpr size_t kWeightBytesInATask = 32 << 10;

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
    const int tiles = ceil_div(from.count, kTileRows);
    auto* quantized = pass.machine.quantized.reserve<QuantizedGroup>(first_group(tiles * kTileRows, groups));
    // By tile, since a tile's rows share cache lines.
    pass.for_each(tiles, size_t(kTileRows) * inputs_, [&](int tile, int) {
        for (int row = tile * kTileRows; row < std::min((tile + 1) * kTileRows, from.count); ++row) {
            pass.kernels.quantize(from[row], factors_, inputs_, quantized + first_group(row, groups));
        }
    });

    epilogue.scales = scales_;
    const Int8Product product = {quantized, groups, weights_, octet_squares_.data(), epilogue};
    const ProductSize size = {from.count, size_t(groups) * kGroup, kTileRows, ceil_div(outputs_, kPanel),
                              panel_bytes(groups)};
    share_product(pass.machine.pool, size,
                  [&](Range rows, Range panels) { pass.kernels.multiply_int8(product, rows, panels); });
    return quantized;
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
