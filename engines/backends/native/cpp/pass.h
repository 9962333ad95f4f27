// One run of a program: its rows, the caller's tensors, and the values that its instructions compute.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "machine.h"

namespace specdec {

template <class T>
struct Span {
    T* data;
    size_t size;

    T& operator[](size_t index) const { return data[index]; }
};

// The caller's inputs and outputs, by name.
struct Tensors {
    std::map<std::string, Span<int32_t>> integers;
    std::map<std::string, Span<float>> floats;

    // It must have room for `least` items.
    Span<int32_t> integer_tensor(const std::string& name, size_t least = 0) const;
};

// What an instruction computes: rows of floats. The number of rows depends on the pass.
struct Value {
    int id = -1;
    int width = 0;

    explicit operator bool() const { return id >= 0; }
};

struct Matrix {
    float* data = nullptr;
    int count = 0;
    size_t stride = 0;
    // If not null, each row's columns that hold values, in ascending order. A row with an empty list has them all.
    const std::vector<int>* columns = nullptr;

    float* operator[](int row) const { return data + row * stride; }
};

// One hypothesis's or one source's tokens, which lie end to end with the other rows'.
struct Row {
    int slot;
    int first_token;
    int width;
    int position;  // of its first token
};

// The names of the tensors that say how a program's tokens form rows.
struct RowLayout {
    std::string tokens;     // has an entry for each token; if empty, the widths say how many there are
    std::string widths;     // if empty, all rows are equally wide
    std::string positions;  // if empty, all start at 0
};

class Pass {
public:
    Pass(Machine& machine, const std::vector<int>& buffer_of_value, const RowLayout& layout, const Tensors& tensors,
         Range slots);

    Machine& machine;
    const Kernels& kernels;
    bool ended = false;  // no further instruction is to run

    const std::vector<Row>& rows() const { return rows_; }
    int batch() const { return int(rows_.size()); }
    int tokens() const { return int(row_of_token_.size()); }
    int row_of_token(int token) const { return row_of_token_[token]; }

    // A tensor of the caller's, which must have room for `least` items.
    Span<int32_t> integers(const std::string& name, size_t least = 0) const;
    Span<float> floats(const std::string& name, size_t least = 0) const;

    Matrix read(Value value) const;
    Matrix read(Value value, int64_t expected_count) const;
    Matrix write(Value value, int64_t count);
    // Sets the `columns` of a value that has been written.
    void keep_only(Value value, std::vector<std::vector<int>> columns) {
        values_[value.id].columns = (columns_[value.id] = std::move(columns)).data();
    }

    // Calls `body(row, thread)` for each row. It uses all threads if `count` rows of `cost` floats are enough work.
    template <class Body>
    void for_each(int count, size_t cost, const Body& body) {
        const int in_a_task = int(kFloatsInATask / cost) + 1;
        machine.pool.run(ceil_div(count, in_a_task), [&](int task, int thread) {
            for (int row = task * in_a_task; row < std::min(count, (task + 1) * in_a_task); ++row) {
                body(row, thread);
            }
        });
    }

private:
    static constexpr size_t kFloatsInATask = 8192;  // a microsecond or two

    const std::vector<int>& buffer_of_value_;
    const Tensors& tensors_;
    std::vector<Row> rows_;
    std::vector<int> row_of_token_;
    std::vector<Matrix> values_;
    std::map<int, std::vector<std::vector<int>>> columns_;  // by a value's id
};

}  // namespace specdec
