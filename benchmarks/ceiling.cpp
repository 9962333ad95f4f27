// The most that an x86 machine can do, for ceiling.py: ceiling THREADS avx2|avx512-vnni int8|float BYTES
// Prints multiply-adds a second, and the bytes a second at which it reads an array of that size over and over.
#include <sys/mman.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <thread>
#include <vector>

constexpr long kIterations = 10'000'000;
constexpr int kChains = 10;  // independent sums, as the assembly below lists them
constexpr size_t kLine = 64;
constexpr size_t kAhead = 8192;
constexpr size_t kHugePage = 2 << 20;
constexpr size_t kBytesToRead = size_t(3) << 30;

template <class Work>
double seconds_on(int threads, Work work) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> running;
    for (int thread = 0; thread < threads; ++thread) {
        running.emplace_back(work, thread);
    }
    for (std::thread& thread : running) {
        thread.join();
    }
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

#define EACH_CHAIN(code) asm volatile(".irp sum,0,1,2,3,4,5,6,7,8,9\n" code "\n.endr")

double multiply_adds_a_second(int threads, bool avx512, bool int8) {
    const double seconds = seconds_on(threads, [=](int) {
        asm volatile("vzeroall");
        for (long iteration = 0; iteration < kIterations; ++iteration) {
            if (avx512 && int8) {
                EACH_CHAIN("vpdpbusd %zmm14, %zmm15, %zmm\\sum");
            } else if (int8) {
                EACH_CHAIN(
                    "vpmaddubsw %ymm14, %ymm15, %ymm12; vpmaddwd %ymm13, %ymm12, %ymm12\n"
                    "vpaddd %ymm12, %ymm\\sum, %ymm\\sum");
            } else if (avx512) {
                EACH_CHAIN("vfmadd231ps %zmm14, %zmm15, %zmm\\sum");
            } else {
                EACH_CHAIN("vfmadd231ps %ymm14, %ymm15, %ymm\\sum");
            }
        }
    });
    const int in_a_vector = (avx512 ? 16 : 8) * (int8 ? 4 : 1);
    return double(threads) * kIterations * kChains * in_a_vector / seconds;
}

double bytes_a_second(int threads, size_t bytes) {
    const size_t share = bytes / threads;
    const size_t allocated = (bytes / kHugePage + 2) * kHugePage;
    char* array = static_cast<char*>(std::aligned_alloc(kHugePage, allocated));
    madvise(array, allocated, MADV_HUGEPAGE);
    std::memset(array, 1, allocated);
    const size_t rounds = kBytesToRead / bytes + 1;
    const double seconds = seconds_on(threads, [&](int thread) {
        const char* own = array + thread * share;
        for (size_t round = 0; round < rounds; ++round) {
            for (size_t at = 0; at < share; at += kLine) {
                __builtin_prefetch(own + at + kAhead, 0, 2);
                static_cast<const volatile char*>(own)[at];
            }
        }
    });
    std::free(array);
    return double(rounds) * bytes / seconds;
}

int main(int, char** arguments) {
    const int threads = std::stoi(arguments[1]);
    const double products =
        multiply_adds_a_second(threads, std::string(arguments[2]) != "avx2", std::string(arguments[3]) == "int8");
    std::printf("%f %f\n", products, bytes_a_second(threads, std::stoull(arguments[4])));
}
