// A bundle's weights file, and the forms that its tensors take in memory. Every read is checked against its size.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "memory.h"
#include "pool.h"

namespace specdec {

class WeightsFile {
public:
    explicit WeightsFile(const std::string& path);
    WeightsFile(const WeightsFile&) = delete;
    ~WeightsFile();

    void require_range(int64_t offset, int64_t bytes) const;
    void read(int64_t offset, int64_t bytes, void* into) const;

private:
    int descriptor_;
    int64_t size_;
};

struct TableShape {
    int64_t offset;
    int rows;
    int width;
    int bits;  // 8, or 4 with the earlier of two values in a byte's low half
};

// Rows of integers with a scale each. A row is read when it is first wanted, so that unused tokens take no memory.
class Table {
public:
    Table(const WeightsFile& file, TableShape shape, const float* scales);

    const TableShape& shape() const { return shape_; }
    // Not for several threads at once.
    void read_row(const Kernels& kernels, int row, float* output);

private:
    int64_t stored_bytes() const { return (int64_t(shape_.width) * shape_.bits + 7) / 8; }
    const int8_t* fetch(int row);

    const WeightsFile& file_;
    TableShape shape_;
    const float* scales_;
    std::vector<const int8_t*> fetched_;  // by row; null until it is read
    std::vector<std::vector<int8_t>> pages_;
    int rows_in_last_page_ = 0;
};

// Loads each tensor once, however many instructions name it.
class Weights {
public:
    Weights(const std::string& path, Pool& pool) : file_(path), pool_(pool) {}

    // Followed by zeros up to a whole group.
    const float* floats(int64_t offset, int count);
    std::vector<int32_t> integers(int64_t offset, int count) const;
    // int8 that is stored [inputs][outputs], packed into panels.
    const uint8_t* matrix(int64_t offset, int inputs, int outputs);
    Table& table(TableShape shape, int64_t scales);

private:
    WeightsFile file_;
    Pool& pool_;
    Arena arena_;
    std::map<std::tuple<int64_t, int>, const float*> floats_;
    std::map<std::tuple<int64_t, int, int>, const uint8_t*> matrices_;
    std::map<std::tuple<int64_t, int, int, int, int64_t>, Table> tables_;
};

}  // namespace specdec
