// Memory that starts as zeros, and costs nothing until it is touched.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

namespace specdec {

// Under AddressSanitizer every array is an allocation of its own and has no room to spare, so that overruns show.
#ifdef SPECDEC_SANITIZED
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif

class Memory {
public:
    Memory() = default;
    // A large block asks for huge pages, which save a pass thousands of TLB misses.
    explicit Memory(size_t bytes);

    // Makes room for `count` items. If it has to grow, what it held is lost.
    template <class T>
    T* reserve(size_t count) {
        if (count * sizeof(T) > bytes_) {
            *this = Memory((kSanitized ? 1 : 2) * count * sizeof(T));
        }
        return as<T>();
    }

    template <class T>
    T* as() const {
        return static_cast<T*>(start_);
    }

    size_t bytes() const { return bytes_; }

private:
    std::shared_ptr<void> owner_;
    void* start_ = nullptr;
    size_t bytes_ = 0;
};

// Allocates arrays end to end, so that they share huge pages. They live as long as the arena.
class Arena {
public:
    template <class T>
    T* take(size_t count) {
        return static_cast<T*>(take_bytes(count * sizeof(T)));
    }

private:
    void* take_bytes(size_t bytes);

    std::vector<Memory> blocks_;
    size_t used_ = 0;  // of the last block
};

}  // namespace specdec
