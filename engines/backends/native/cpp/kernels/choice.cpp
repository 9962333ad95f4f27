// Which kernels this CPU can run. Unlike the kernels' files, this one is compiled for any CPU of the architecture.
#include "../fault.h"
#include "kernels.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace specdec {

std::vector<const Kernels*> supported_kernels() {
    std::vector<const Kernels*> supported;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
        supported.push_back(&kAvx512Vnni);
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {  // every such CPU has F16C too
        supported.push_back(&kAvx2);
    }
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
        supported.push_back(&kArmDot);
    }
#elif defined(__aarch64__) && defined(__APPLE__)
    supported.push_back(&kArmDot);  // every Apple silicon Mac has it
#endif
    return supported;
}

const Kernels& kernels_named(const std::string& name) {
    for (const Kernels* kernels : supported_kernels()) {
        if (name == kernels->name) {
            return *kernels;
        }
    }
    throw Fault("this CPU cannot run the kernels " + name);
}

}  // namespace specdec
