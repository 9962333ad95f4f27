// The kernels for 64-bit Arm with the dot product extension.
#include <arm_neon.h>

#include "vector_types.h"

namespace specdec {
namespace {

constexpr int kLanes = 4;
constexpr int kRegisters = 32;
using Floats = Vector<float, kLanes>;
using Ints = Vector<int32_t, kLanes>;

inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

inline bool any(Ints mask) { return vmaxvq_u32(vreinterpretq_u32_s32(mask)) != 0; }

inline Floats load_halves(const uint16_t* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }

inline void store_halves(uint16_t* to, Floats x) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(x))); }

inline Ints load_bytes(const int8_t* from) { return Ints{from[0], from[1], from[2], from[3]}; }

inline Ints load_byte_pairs(const uint8_t* from) {
    return vreinterpretq_s32_s16(vmovl_s8(vreinterpret_s8_u8(vld1_u8(from))));
}

inline void store_bytes(int8_t* to, Ints x) {
    int16x4_t words = vmovn_s32(x);
    int8x8_t bytes = vmovn_s16(vcombine_s16(words, words));
    std::memcpy(to, &bytes, kLanes);
}

inline void store_four_as_bytes(int8_t* to, const Ints* x) {
    for (int vector = 0; vector < 4; ++vector) {
        store_bytes(to + vector * kLanes, x[vector]);
    }
}

// Arm multiplies signed bytes by signed ones. So `dot` takes the offset out of the weights, and needs no correction.
inline Ints dot_start(int32_t) { return Ints{}; }

inline Ints dot(Ints sums, Ints weights, Ints activations) {
    uint8x16_t centred = veorq_u8(vreinterpretq_u8_s32(weights), vdupq_n_u8(kWeightOffset));
    return vdotq_s32(sums, vreinterpretq_s8_u8(centred), vreinterpretq_s8_s32(activations));
}

inline Ints dot_pairs(Ints sums, Ints a, Ints b) {
    const int16x8_t left = vreinterpretq_s16_s32(a);
    const int16x8_t right = vreinterpretq_s16_s32(b);
    const int32x4_t low = vmull_s16(vget_low_s16(left), vget_low_s16(right));
    return vaddq_s32(sums, vpaddq_s32(low, vmull_high_s16(left, right)));
}

inline Ints look_up(const uint8_t* table, Ints indices) {
    return vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_s32(indices)));
}

}  // namespace
}  // namespace specdec

#include "all.h"

const specdec::Kernels specdec::kArmDot = specdec::all_kernels("arm-dot");
