// A linear layer's weights, in int8 or in floats, and how threads share their product with a pass's rows.
#pragma once

#include "../instruction.h"

namespace specdec {

class Int8Weights {
public:
    // Reads the fields `weights`, `scales` and `factors`, each with `prefix` before its name.
    Int8Weights(Instruction& in, int inputs, int outputs, const std::string& prefix = "");

    // What the input is multiplied by before it is quantized. It may be null.
    const float* factors() const { return factors_; }
    // Returns the quantized rows, which last until the next product.
    const QuantizedGroup* multiply(Pass& pass, Matrix from, Epilogue epilogue) const;

private:
    int inputs_;
    int outputs_;
    const float* factors_;
    const uint8_t* weights_;
    const float* scales_;
};

class FloatWeights {
public:
    // Reads the fields `weights`, `type` and `transposed`.
    FloatWeights(Instruction& in, int inputs, int outputs);

    void multiply(Pass& pass, Matrix from, const Epilogue& epilogue) const;
    // For a caller that computes only some panels.
    FloatProduct product(Matrix from, const Epilogue& epilogue) const;

private:
    FloatMatrixShape shape_;
    const uint8_t* weights_;
};

}  // namespace specdec
