#include "pass.h"

#include <numeric>

#include "fault.h"

namespace specdec {
namespace {

template <class T>
Span<T> find(const std::map<std::string, Span<T>>& tensors, const std::string& name, size_t least) {
    auto found = tensors.find(name);
    if (found == tensors.end()) {
        throw Fault("there is no tensor " + name + " of the right type");
    }
    if (found->second.size < least) {
        throw Fault("the tensor " + name + " is too small");
    }
    return found->second;
}

}  // namespace

Span<int32_t> Tensors::integer_tensor(const std::string& name, size_t least) const {
    return find(integers, name, least);
}

Pass::Pass(Machine& machine, const std::vector<int>& buffer_of_value, const RowLayout& layout, const Tensors& tensors,
           Range slots)
    : machine(machine),
      kernels(machine.kernels),
      buffer_of_value_(buffer_of_value),
      tensors_(tensors),
      values_(buffer_of_value.size()) {
    require_within("the first slot", slots.first, 0, machine.capacities.slots - 1);
    require_within("the end of the slots", slots.end, slots.first + 1, machine.capacities.slots);
    const int batch = slots.end - slots.first;
    const int32_t* widths = layout.widths.empty() ? nullptr : integers(layout.widths, batch).data;
    const int64_t given = layout.tokens.empty() && widths ? std::accumulate(widths, widths + batch, int64_t(0))
                                                          : int64_t(integers(layout.tokens).size);
    const int count = int(require_within("the number of tokens", given, 1, kLargestSize));
    const int32_t* positions = layout.positions.empty() ? nullptr : integers(layout.positions, batch).data;

    for (int row = 0; row < batch; ++row) {
        int width = require_within("a row's width", widths ? widths[row] : count / batch, 1, count - tokens());
        int position = require_within("a row's position", positions ? positions[row] : 0, 0, kLargestSize);
        rows_.push_back({slots.first + row, tokens(), width, position});
        row_of_token_.insert(row_of_token_.end(), width, row);
    }
    require(tokens() == count, "the rows' widths do not add up to the number of tokens");
}

Span<int32_t> Pass::integers(const std::string& name, size_t least) const {
    return tensors_.integer_tensor(name, least);
}

Span<float> Pass::floats(const std::string& name, size_t least) const { return find(tensors_.floats, name, least); }

Matrix Pass::read(Value value) const { return values_[value.id]; }

Matrix Pass::read(Value value, int64_t expected_count) const {
    require_within("a value's number of rows", values_[value.id].count, expected_count, expected_count);
    return values_[value.id];
}

Matrix Pass::write(Value value, int64_t count) {
    require_within("a value's number of rows", count, 1, kLargestSize);
    // The extra vector lets kernels read past a head's end, and keeps wide rows out of each other's cache sets.
    const size_t stride = round_up(value.width, kGroup) + kBlock;
    float* data = machine.buffers[buffer_of_value_[value.id]].reserve<float>(count * stride);
    return values_[value.id] = {data, int(count), stride};
}

}  // namespace specdec
