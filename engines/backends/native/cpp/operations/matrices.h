// A linear layer's weights, in int8 or in floats, and how threads share their product with a pass's rows.
#pragma once

#include "../instruction.h"

namespace specdec {

class Int8Weights {
public:
    // Reads the fields `weights`, `scales` and `factors`.
    Int8Weights(Instruction& in, int inputs, int outputs);
    // The arrays are the caller's, who calls `measure` once the weights are written.
    Int8Weights(int inputs, int outputs, const float* factors, const uint8_t* weights, const float* scales)
        : inputs_(inputs), outputs_(outputs), factors_(factors), weights_(weights), scales_(scales) {}

    // Notes what the kernels need to know of the weights in advance.
    void measure(Machine& machine);
    // Returns the quantized rows, which last until the next product.
    const QuantizedGroup* multiply(Pass& pass, Matrix from, Epilogue epilogue) const;

private:
    int inputs_;
    int outputs_;
    const float* factors_;  // what the input is multiplied by before it is quantized; may be null
    const uint8_t* weights_;
    const float* scales_;
    std::vector<uint16_t> octet_squares_;
};

// int8 weights with each output's lying together, so that a few outputs can be computed without reading the rest. They
// are packed into panels as they are used, and so give the same bits as Int8Weights.
class Int8Rows {
public:
    // Reads the fields `weights`, `scales`, `factors` and `bias`.
    Int8Rows(Instruction& in, int inputs, int outputs);

    // The result lasts until the next product.
    const QuantizedGroup* quantize(Pass& pass, Matrix from) const;
    // Computes every output of some rows, which start at a multiple of kTileRows.
    void multiply(Pass& pass, const QuantizedGroup* input, Range rows, Matrix to) const;
    // Computes the `outputs` of one row. `row` is its first_group().
    void score(const Kernels& kernels, const QuantizedGroup* row, Span<const int> outputs, float* results,
               Memory& scratch) const;

private:
    const uint8_t* weights_of(int output) const { return weights_ + size_t(output) * groups_ * kGroup; }

    int inputs_;
    int outputs_;
    int groups_;
    const float* factors_;  // this and the bias may be null
    const float* bias_;
    const uint8_t* weights_;
    const float* scales_;
};

class FloatWeights {
public:
    // Reads the fields `weights`, `type` and `transposed`.
    FloatWeights(Instruction& in, int inputs, int outputs);

    const FloatMatrixShape& shape() const { return shape_; }
    // `output` is [inputs][kernels.float_panel].
    void widen_panel(const Kernels& kernels, int panel, float* output) const;
    void multiply(Pass& pass, Matrix from, const Epilogue& epilogue) const;
    // For a caller that computes only some panels.
    FloatProduct product(Matrix from, const Epilogue& epilogue) const;

private:
    FloatMatrixShape shape_;
    const uint8_t* weights_;
};

}  // namespace specdec
