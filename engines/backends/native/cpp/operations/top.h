// The largest few of a row of logits.
#pragma once

#include <algorithm>
#include <cmath>

#include "../pass.h"

namespace specdec {

struct Scored {
    int index;
    float value;
};

// Fills `top` with `count` entries, the largest first and ties by index. An entry that the row cannot fill gets
// index 0 and minus infinity. If the row holds a NaN, every entry gets that NaN and its index.
inline void find_top(const Kernels& kernels, const float* values, int width, Scored* top, int count) {
    std::fill_n(top, count, Scored{0, -INFINITY});
    for (int index = 0; (index = kernels.find_above(values, {index, width}, top[count - 1].value)) < width; ++index) {
        const Scored found = {index, values[index]};
        if (std::isnan(found.value)) {
            std::fill_n(top, count, found);
            return;
        }
        int place = count - 1;
        for (; place > 0 && top[place - 1].value < found.value; --place) {
            top[place] = top[place - 1];
        }
        top[place] = found;
    }
}

// The same for a row of a matrix, which may have values in only some columns.
inline void find_top(const Kernels& kernels, Matrix matrix, int row, int width, Scored* top, int count) {
    if (!matrix.columns || matrix.columns[row].empty()) {
        return find_top(kernels, matrix[row], width, top, count);
    }
    const std::vector<int>& columns = matrix.columns[row];
    std::vector<float> values(columns.size());
    std::transform(columns.begin(), columns.end(), values.begin(), [&](int column) { return matrix[row][column]; });
    find_top(kernels, values.data(), int(values.size()), top, count);
    std::for_each(top, top + count, [&](Scored& each) { each.index = columns[each.index]; });
}

}  // namespace specdec
